//! `railcast topo`, run as a user would.

use std::process::Command;

use serde_json::{Value, json};

const TWO_PACKAGES: &str = "--xml topology/tests/machines/two-packages.xml";

fn topo(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_railcast"));
    command.arg("topo").args(args.split_whitespace()).env_remove("RAILCAST_NICS");
    command
}

/// The standard output of a command that must succeed and log nothing.
fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// These fields of each rank, from the JSON output.
fn ranks(command: &mut Command, fields: &[&str]) -> Value {
    let report: Value = serde_json::from_str(&stdout(command.arg("--json"))).unwrap();
    let row = |rank: &Value| Value::from_iter(fields.iter().map(|&f| rank.get(f).unwrap().clone()));
    report["ranks"].as_array().unwrap().iter().map(row).collect()
}

#[test]
fn json_lists_ranks_in_order_with_nulls_for_those_not_within_a_package() {
    let binds = "--bind 15=4 --bind 9=NONE --bind 8=5-7 --bind 12=3-4 --bind 10=0,2";
    let mut command = topo(&format!("{TWO_PACKAGES} {binds}"));
    let expected = json!([
        [8, 1, 0, ["efa4"]],
        [9, null, null, ["efa0", "efa1", "efa2"]],
        [10, 0, 0, ["efa0", "efa1", "efa2", "efa3"]],
        [12, null, null, ["efa3", "efa4", "efa5"]],
        [15, 1, 1, ["efa5"]],
    ]);
    assert_eq!(ranks(&mut command, &["rank", "package", "package_rank", "nics"]), expected);
}

#[test]
fn the_tree_in_the_manual_is_what_the_command_prints() {
    let manual = include_str!("../../docs/placement.md");
    let (_, example) = manual.split_once("$ railcast topo ").unwrap();
    let (args, rest) = example.split_once('\n').unwrap();
    let (tree, _) = rest.split_once("```").unwrap();
    assert_eq!(stdout(&mut topo(args)), tree);
}

#[test]
fn without_flags_it_places_this_process_on_this_host() {
    assert_eq!(ranks(&mut topo(""), &["rank"]), json!([[0]]));
}

#[test]
fn named_nics_override_placement_and_the_flag_beats_the_variable() {
    let chosen = |flag| {
        let mut command = topo(&format!("{TWO_PACKAGES} --bind 0=0 {flag}"));
        ranks(command.env("RAILCAST_NICS", " MLX5_0, efa5-rdm,efa5"), &["nics", "reason"])
    };
    assert_eq!(chosen(""), json!([[["mlx5_0", "efa5"], "named by RAILCAST_NICS"]]));
    assert_eq!(chosen("--nics eth0"), json!([[["eth0"], "named by --nics"]]));
}

#[test]
fn wrong_usage_exits_with_2_and_the_cause() {
    for (args, cause) in [
        ("--bind 0", "no `=`"),
        ("--bind x=0", "`x` is not a rank"),
        ("--bind 0=3-1", "runs backwards"),
        ("--bind 0=6-9", "the CPUs are 0-7"),
        ("--bind 0=0 --bind 0=none", "rank 0 is given twice"),
        ("--gpu 0=1 --gpu 0=2", "rank 0 is given twice"),
        ("--gpu 0=cuda7", "no GPU `cuda7`"),
        ("--nics efa0,efa9", "no NIC `efa9`"),
    ] {
        let output = topo(&format!("{TWO_PACKAGES} {args}")).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{args}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}

#[test]
fn a_file_that_holds_no_machine_exits_with_1_and_its_name() {
    for file in ["absent.xml", "Cargo.toml"] {
        let output = topo(&format!("--xml {file}")).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains(file), "{output:?}");
    }
}
