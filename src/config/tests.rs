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
    assert_eq!(settings.hub_address, Some(HubAddress::Explicit { host: "::1".into(), port: 7100 }));
    assert_eq!(settings.nics, ["eth0", "eth1"]);
    assert_eq!((settings.no_auth, settings.peer_timeout.as_millis()), (true, 2500));
}

#[test]
fn a_direct_path_that_the_provider_rules_out_is_refused_by_name() {
    for (provider, setting) in [("tcp", CUDA_IPC), ("shm", GPUDIRECT)] {
        let refused = resolve(Config::new(), &[(PROVIDER, provider), (setting, "On")]);
        assert!(matches!(refused, Err(Error::Setting { name, .. }) if name == setting));
    }
    let settings = resolve(Config::new(), &[(CUDA_IPC, "1"), (GPUDIRECT, " AUTO ")]).unwrap();
    assert_eq!((settings.cuda_ipc, settings.gpudirect), (true, GpuDirect::Auto));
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
    assert_eq!(place(Config::new().world_size(1), &torchrun), (0, 1));
}

/// Where a process meets the others, given variables such as `A=1 B=2`.
fn hub_address(variables: &str) -> Result<HubAddress> {
    let pairs = variables.split_whitespace().rev().map(|pair| pair.split_once('=').unwrap());
    resolve(Config::new(), &Vec::from_iter(pairs)).map(|settings| settings.hub_address.unwrap())
}

const TORCHRUN: &str = "RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=29500";
const OPEN_MPI: &str =
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=7";
const SLURM: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=7 SLURM_STEP_ID=0 \
                     SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=b[10,20] RAILCAST_TOKEN=t";
const LWS: &str = "LWS_WORKER_INDEX=1 LWS_GROUP_SIZE=2 LWS_LEADER_ADDRESS=c-0.c RAILCAST_TOKEN=t";

#[test]
fn the_innermost_launcher_says_where_rank_0_is() {
    let cases = [
        (format!("{SLURM} {TORCHRUN}"), "127.0.0.1"),
        (format!("{SLURM} {TORCHRUN} LOCAL_WORLD_SIZE=2"), "a"),
        (format!("{SLURM} {OPEN_MPI}"), "127.0.0.1"),
        (format!("{SLURM} PMI_RANK=1 PMI_SIZE=4"), "b10"),
        (format!("{SLURM} SLURM_STEP_NUM_NODES=1"), "127.0.0.1"),
        (format!("{SLURM} RAILCAST_ADDR=d:1"), "d"),
        (format!("{LWS} JOB_COMPLETION_INDEX=0"), "c-0.c"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=1".into(), "127.0.0.1"),
    ];
    for (variables, host) in cases {
        assert_eq!(hub_address(&variables).unwrap().host(), host, "{variables}");
    }
}

#[test]
fn what_a_launcher_leaves_open_is_asked_for_by_name() {
    let cases = [
        (format!("{SLURM} {OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=2"), ADDR),
        (format!("{SLURM} PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=2"), ADDR),
        (format!("{SLURM} RANK=1 WORLD_SIZE=2"), ADDR),
        (format!("{TORCHRUN} RAILCAST_WORLD_SIZE=2"), ADDR),
        (format!("{TORCHRUN} LOCAL_WORLD_SIZE=2"), TOKEN),
        ("JOB_COMPLETION_INDEX=0".into(), WORLD_SIZE),
        ("JOB_COMPLETION_INDEX=0 RAILCAST_WORLD_SIZE=2".into(), ADDR),
    ];
    for (variables, wanted) in cases {
        let error = hub_address(&variables).unwrap_err();
        assert!(matches!(error, Error::Setting { name, .. } if name == wanted), "{error}");
    }
}

#[test]
fn jobs_differ_but_the_ranks_of_one_agree() {
    let spread = format!("{TORCHRUN} LOCAL_WORLD_SIZE=2 RAILCAST_TOKEN=t");
    let cases = [
        (TORCHRUN, "RANK=2", true),
        (TORCHRUN, "MASTER_PORT=29501", false),
        (TORCHRUN, "TORCHELASTIC_RESTART_COUNT=1", false),
        (&spread, "TORCHELASTIC_RESTART_COUNT=1 MASTER_ADDR=localhost", true),
        (OPEN_MPI, "PMIX_NAMESPACE=8", false),
        (SLURM, "SLURM_STEP_ID=1", false),
    ];
    for (variables, change, is_same) in cases {
        let [a, b] =
            ["", change].map(|more| hub_address(&format!("{variables} {more}")).unwrap().job());
        assert_eq!(a == b, is_same, "{change}");
    }
}

#[test]
fn the_first_host_is_found_in_the_launchers_notation() {
    let lists =
        [("a", "a"), ("a,b[1-2]", "a"), ("g[08-10,20],h", "g08"), ("r[1,2]n[3]x,y", "r1n3x")];
    for (list, first) in lists {
        assert_eq!(launcher::first_node(list).unwrap(), first);
    }
    let hosts = "127.0.0.1\tlocalhost\n10.0.0.5\tmy-job-12.pods.ns.svc\tmy-job-12\n";
    assert_eq!(launcher::first_pod("my-job-12", hosts).unwrap(), "my-job-0.pods.ns.svc");
    assert_eq!(launcher::first_pod("my-job-12", "10.0.0.5\tmy-job-12\n"), None);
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
        (ADDR, "http://host:1"),
        (ADDR, "host:0"),
        (PROVIDER, "udp"),
        (NO_AUTH, "maybe"),
        (PORTS, "0"),
        (PORTS, "7100-7000"),
        (PORTS, "7000-70000"),
        (PORTS, "7000-"),
        (PORTS, "-7000"),
        (PORTS, "7000,7100"),
        (PORTS, "7000-7100-7200"),
        (PORTS, "http"),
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
fn durations_and_addresses_are_taken_as_people_write_them() {
    let cases = [
        ("10s", 10.0),
        ("2m", 120.0),
        ("2M", 120.0),
        ("1.5 s", 1.5),
        ("500ms", 0.5),
        ("1h 30min", 5400.0),
    ];
    for (text, seconds) in cases {
        let settings = resolve(Config::new(), &[(PEER_TIMEOUT, text)]).unwrap();
        assert_eq!(settings.peer_timeout.as_secs_f64(), seconds, "{text}");
    }
    for text in ["tcp://host:7100", " TCP://Host:7100/"] {
        assert_eq!(HubAddress::parse(text), HubAddress::parse("host:7100"));
    }
}

#[test]
fn ports_are_taken_as_people_write_them() {
    let ports = |config, text| resolve(config, &[(PORTS, text)]).map(|settings| settings.ports);
    for text in ["7000-7100", "7000:7100", " 7000 - 7100\n", "7000\t7100", "7000–7100"] {
        assert_eq!(ports(Config::new(), text).unwrap(), Some(7000..=7100), "{text}");
    }
    assert_eq!(ports(Config::new(), "65535").unwrap(), Some(65535..=65535));
    assert_eq!(ports(Config::new(), "").unwrap(), None);
    assert_eq!(ports(Config::new().ports(1..=2), "7000").unwrap(), Some(1..=2));
    assert!(ports(Config::new().ports(0..=2), "").is_err());
}

#[test]
fn the_token_is_never_printed() {
    assert!(!format!("{:?}", Config::new().token("hunter2")).contains("hunter2"));
}
