//! What `railcast cast` sends to whom, leaves out and deletes.

use std::fs;

use serde_json::{Value, json};

use crate::command::{Exit, launch, railcast, run, tree::Tree};

fn cast(dir: &Tree, ranks: u32, arguments: &str) -> Exit {
    let script = format!("set -f; exec $RAILCAST cast --json {arguments}");
    run(&mut launch(dir, &format!("-n {ranks}"), &script))
}

/// That field of each rank's result.
fn field(exit: &Exit, name: &str) -> Vec<Value> {
    let mut results =
        Vec::from_iter(exit.stdout.lines().map(|line| line.parse::<Value>().unwrap()));
    results.sort_by_key(|result| result["rank"].as_u64());
    results.iter().map(|result| result[name].clone()).collect()
}

fn listing(dir: &Tree, top: &str) -> String {
    Vec::from_iter(dir.snapshot(top).keys().skip(1).map(|path| path.to_str().unwrap())).join(" ")
}

fn tree(top: &str, dir: &Tree, files: &str) {
    files.split(' ').for_each(|file| dir.file(format!("{top}/{file}"), 100));
}

#[test]
fn a_content_goes_once_and_only_to_the_rank_that_lacks_it() {
    let dir = Tree::new();
    dir.file("src/blobs/1", 3_000_000);
    dir.file("src/blobs/2", 3_000_000);
    dir.link("src/snapshot/model", "../blobs/1");
    fs::copy(dir.join("src/blobs/1"), dir.join("src/twin")).unwrap();
    dir.chmod("src/twin", 0o400);
    let received = || {
        let exit = cast(&dir, 3, "src out/{rank}").succeeded();
        (0..3)
            .for_each(|rank| assert_eq!(dir.snapshot(&format!("out/{rank}")), dir.resolved("src")));
        field(&exit, "bytes_received")
    };
    assert_eq!(received(), [6_000_000; 3]);
    for path in ["1/twin", "2/twin", "2/blobs/1", "2/snapshot/model"] {
        fs::remove_file(dir.join("out").join(path)).unwrap();
    }
    assert_eq!(received(), [0, 0, 3_000_000]);
}

#[test]
fn globs_match_names_at_any_depth_or_paths_from_the_top() {
    let dir = Tree::new();
    tree("src", &dir, "a.bin a.json old/b.json sub/c.bin sub/old/d.json");
    for (globs, expected) in [
        ("--include *.json", "a.json old old/b.json sub sub/old sub/old/d.json"),
        ("--include *.json --exclude old/", "a.json"),
        ("--exclude /old --exclude *.bin", "a.json sub sub/old sub/old/d.json"),
        ("--include ./sub/*.bin --include 'a.{json,txt}'", "a.json sub sub/c.bin"),
        ("--include sub --exclude **/old/*", "sub sub/c.bin sub/old"),
    ] {
        cast(&dir, 2, &format!("src out{{rank}} {globs}")).succeeded();
        assert_eq!(listing(&dir, "out1"), expected, "{globs}");
        ["out0", "out1"].iter().for_each(|out| fs::remove_dir_all(dir.join(out)).unwrap());
    }
    dir.link("src/lost", "gone");
    dir.fifo("src/pipe");
    cast(&dir, 1, "src out --include *.bin").succeeded();
    cast(&dir, 1, "src out --exclude lost --exclude pipe").succeeded();
    cast(&dir, 1, "src new --include *.jsno").exited(1, &["no file of \"src\" is included by"]);
    run(&mut railcast(&dir, "cast src new --exclude [a"))
        .exited(2, &["--exclude", "\"[a\" is no glob"]);
}

#[test]
fn only_delete_deletes_and_it_spares_what_is_left_out_or_linked_to() {
    let dir = Tree::new();
    tree("src", &dir, "a sub/b");
    tree("out", &dir, "logs/x.log logs/y old/deep/z sub/stale");
    dir.file("outside/precious", 7);
    dir.link("out/link", "../outside");
    dir.chmod("out/old/deep", 0o555);
    cast(&dir, 1, "src out").succeeded();
    assert!(dir.join("out/sub/stale").exists());
    cast(&dir, 2, "src out --delete --exclude *.log").succeeded();
    assert_eq!(listing(&dir, "out"), "a logs logs/x.log sub sub/b");
    assert_eq!(listing(&dir, "outside"), "precious");

    // As a snapshot leads into its cache.
    dir.link("src/weights.bin", "../out/logs/x.log");
    dir.link("out/latest", "../src");
    cast(&dir, 1, "out/latest out --delete --exclude *.bin").succeeded();
    assert_eq!(listing(&dir, "out"), "a latest logs logs/x.log sub sub/b");

    dir.link("out/journal", "logs");
    dir.link("src/log.bin", "../out/journal/x.log");
    cast(&dir, 1, "out/latest/ out --delete --exclude *.bin").succeeded();
    assert!(dir.join("src/log.bin").exists() && dir.join("out/latest").exists());

    dir.link("src/all", "../outside");
    cast(&dir, 1, "src outside --delete").exited(1, &["lies within the source"]);
    assert_eq!(listing(&dir, "outside"), "precious");
}

#[test]
fn a_dry_run_or_a_failure_changes_nothing() {
    let dir = Tree::new();
    tree("out/src", &dir, "a b");
    tree("out", &dir, "stale");
    tree("new", &dir, "stale");
    fs::copy(dir.join("out/src/a"), dir.join("new/a")).unwrap();
    dir.dir("blocked/b");
    dir.file("blocked/stale", 1);
    let before = dir.snapshot("");
    let exit = cast(&dir, 1, "out/src new --delete --dry-run").succeeded();
    let at = |path| json!([dir.canonicalize().unwrap().join(path)]);
    let found = ["lacking", "deleted", "bytes_received"].map(|name| field(&exit, name).remove(0));
    assert_eq!(found, [at("new/b"), at("new/stale"), json!(100)]);
    cast(&dir, 1, "out/src out --delete").exited(1, &["out/src\" is the source"]);
    cast(&dir, 1, "out out/src --delete --exclude b").exited(1, &["lies within the source"]);
    cast(&dir, 1, "/proc/version new/version").exited(1, &["cannot read \"/proc/version\""]);
    cast(&dir, 1, "out/src blocked --delete").exited(1, &["it is a directory"]);
    assert_eq!(dir.snapshot(""), before);
}
