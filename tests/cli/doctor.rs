//! `railcast doctor`, alone and as a job.

use serde_json::{Value, json};

use crate::command::{Exit, launch, program, railcast, run, tree::Tree};

/// Without a provider, doctor alone opens no tcp endpoint.
fn alone(arguments: &str) -> Exit {
    run(railcast(&Tree::new(), arguments).env("RAILCAST_PROVIDER", "auto"))
}

fn job(options: &str, arguments: &str) -> Exit {
    run(&mut launch(&Tree::new(), options, &format!("exec $RAILCAST doctor {arguments}")))
}

fn parse(exit: &Exit) -> Value {
    serde_json::from_str(&exit.stdout).unwrap()
}

fn finding<'a>(report: &'a Value, words: &str) -> Option<&'a Value> {
    let mut findings = report["findings"].as_array().unwrap().iter();
    findings.find(|finding| finding["what"].as_str().unwrap().contains(words))
}

#[test]
fn alone_it_lists_the_library_each_provider_and_the_limits() {
    let text = alone("doctor").succeeded().stdout;
    for words in ["libfabric.so", "lo (127.0.0.1)", "locked memory", "descriptors", "huge pages"] {
        assert!(text.contains(words), "no {words:?} in: {text}");
    }
    let report = parse(&alone("doctor --json").succeeded());
    for (index, name) in ["efa", "verbs", "tcp"].into_iter().enumerate() {
        let provider = &report["providers"][index];
        assert_eq!(provider["provider"], name);
        assert!(provider["nics"] != json!([]) || provider["passed_over"] != json!([]));
    }
}

#[test]
fn without_libfabric_it_gives_the_cure_once_and_the_rest_of_the_report() {
    let report = parse(&alone("doctor --json --libfabric absent.so").exited(1, &["a problem"]));
    assert_eq!(report["libfabric"], Value::Null);
    assert_eq!(finding(&report, "apt install libfabric1").unwrap()["severity"], "problem");
    assert!(report["limits"]["descriptors"].is_u64());
}

#[test]
fn a_nic_that_is_named_and_absent_is_a_problem_and_a_bad_setting_is_wrong_usage() {
    let report = parse(&alone("doctor --json --provider tcp --nics absent0").exited(1, &[]));
    assert_eq!(finding(&report, "no NIC called \"absent0\"").unwrap()["severity"], "problem");
    alone("doctor --provider pigeon").exited(2, &["RAILCAST_PROVIDER"]);
    alone("doctor --conformance").exited(2, &["launch -n 2"]);
}

#[test]
fn a_low_limit_is_a_warning_with_its_cure() {
    let dir = Tree::new();
    let mut shell = program("sh", &dir);
    shell.args(["-c", "ulimit -n 100; exec $RAILCAST doctor --json --provider auto"]);
    let report = parse(&run(&mut shell).succeeded());
    let cure = &finding(&report, "100 descriptors").unwrap()["cure"];
    assert!(cure.as_str().unwrap().contains("ulimit -n"));
}

#[test]
fn as_a_job_it_measures_the_path_from_each_rank_to_the_next() {
    let report = parse(&job("-n 3 --provider tcp", "--json").succeeded());
    for rank in 0..3 {
        let (member, path) = (&report["ranks"][rank], &report["ranks"][rank]["path"]);
        assert_eq!(member["rails"], json!([{"provider": "tcp", "nic": "lo", "ip": "127.0.0.1"}]));
        assert_eq!((&path["to"], &path["provider"]), (&json!((rank + 1) % 3), &json!("tcp")));
        assert!(path["latency_us"].as_f64() > Some(0.0));
        assert!(path["bytes_per_second"].as_u64() > Some(0));
    }
    assert_eq!(finding(&report, "fell back"), None, "tcp was asked for");
}

#[test]
fn a_job_longer_than_one_run_of_turns_is_measured_whole() {
    let report = parse(&job("-n 17 --provider shm", "--json").succeeded());
    assert!((0..17).all(|rank| report["ranks"][rank]["path"]["latency_us"].is_f64()));
}

#[test]
fn it_runs_the_conformance_suite_and_counts_what_passed() {
    let exit = job("-n 2 --provider tcp", "--conformance").succeeded();
    let passed = exit.stderr.lines().filter(|line| line.starts_with("passed ")).count();
    let summary = format!("\n{passed} conformance checks passed");
    assert!(passed > 0 && exit.stdout.contains(&summary), "{exit:?}");
    assert!(exit.stdout.contains("   0     1  tcp"), "{exit:?}");
}

#[test]
fn libfabric_is_kept_off_gpus_except_in_the_programs_that_launch_starts() {
    let dir = Tree::new();
    let mut doctor = railcast(&dir, "doctor");
    doctor.env("RAILCAST_PROVIDER", "auto").env("RUST_LOG", "debug");
    assert!(run(doctor.env_remove("FI_HMEM")).stderr.contains("setting FI_HMEM=system"));
    assert!(!run(doctor.env("FI_HMEM", "cuda")).stderr.contains("setting FI_HMEM"));
    run(launch(&dir, "-n 1", "test -z \"$FI_HMEM\"").env_remove("FI_HMEM")).succeeded();
}
