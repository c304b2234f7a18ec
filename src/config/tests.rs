use super::*;

fn resolve(config: Config, variables: &[(&str, &str)]) -> Result<Settings> {
    config.resolve(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, v)| (*v).into()))
}

#[test]
fn nothing_set_is_a_job_of_one() {
    let settings = resolve(Config::new(), &[(RANK, ""), (PROVIDER, " ")]).unwrap();
    assert_eq!((settings.rank, settings.world_size, settings.provider), (0, 1, Provider::Auto));
    assert_eq!((settings.peer_timeout.as_secs(), settings.join_timeout.as_secs()), (10, 300));
}

#[test]
fn case_and_spaces_do_not_matter() {
    let variables = [
        (RANK, " 1\r"),
        (WORLD_SIZE, "2 "),
        (ADDR, " [::1]:7100 "),
        (PROVIDER, " TCP\n"),
        (NICS, "eth0, eth1 ,ETH0,"),
        (NO_AUTH, "Yes"),
        (PEER_TIMEOUT, " 2.5"),
    ];
    let settings = resolve(Config::new(), &variables).unwrap();
    assert_eq!((settings.rank, settings.world_size, settings.provider), (1, 2, Provider::Tcp));
    assert_eq!(settings.addr, Some(("::1".into(), 7100)));
    assert_eq!(settings.nics, ["eth0", "eth1"]);
    assert_eq!((settings.no_auth, settings.peer_timeout.as_millis()), (true, 2500));
}

#[test]
fn the_program_beats_a_variable_and_that_the_innermost_launcher() {
    let slurm = [(ADDR, "a:1"), ("SLURM_PROCID", "1"), ("SLURM_STEP_NUM_TASKS", "2")];
    let torchrun = [&slurm[..], &[("RANK", "5"), ("WORLD_SIZE", "8")]].concat();
    let ours = [&torchrun[..], &[(RANK, "6")]].concat();
    let place =
        |config, variables| resolve(config, variables).map(|s| (s.rank, s.world_size)).unwrap();
    assert_eq!(place(Config::new(), &slurm[..2]), (0, 1));
    assert_eq!(place(Config::new(), &slurm), (1, 2));
    assert_eq!(place(Config::new(), &torchrun), (5, 8));
    assert_eq!(place(Config::new(), &ours), (6, 8));
    assert_eq!(place(Config::new().rank(7), &ours), (7, 8));
}

#[test]
fn a_bad_value_is_refused_by_its_name() {
    let cases = [
        (RANK, "-1"),
        (RANK, "1"),
        (WORLD_SIZE, "0"),
        (WORLD_SIZE, "4000000000"),
        (ADDR, "host"),
        (ADDR, "::1"),
        (ADDR, "tcp://host:1"),
        (ADDR, "host:0"),
        (PROVIDER, "udp"),
        (NO_AUTH, "maybe"),
        (PEER_TIMEOUT, "0"),
        (PEER_TIMEOUT, "2,5"),
        (JOIN_TIMEOUT, "nan"),
        (JOIN_TIMEOUT, "1e18"),
    ];
    for case in cases {
        let error = resolve(Config::new(), &[case]).unwrap_err();
        assert!(
            matches!(error, Error::Setting { name, .. } if name == case.0),
            "{case:?}: {error}"
        );
    }
}

#[test]
fn the_token_is_never_printed() {
    assert!(!format!("{:?}", Config::new().token("hunter2")).contains("hunter2"));
}
