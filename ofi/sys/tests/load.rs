//! The library is loaded once for a process, so one test walks through that life in order.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, mem, ptr};

use railcast_ofi_sys::{Library, LoadError, Version};

fn handlers() -> Vec<libc::sighandler_t> {
    // SAFETY: zeros are a valid `sigaction`, and a null new action changes nothing.
    let handler = |signal| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    };
    (1..32).map(handler).collect()
}

/// Builds a library that exports one function, which returns the packed form of 1.11.
fn stub(function: &str) -> PathBuf {
    let base = Path::new(env!("CARGO_TARGET_TMPDIR")).join(function);
    let (source, library) = (base.with_extension("c"), base.with_extension("so"));
    fs::write(&source, format!("int {function}(void) {{ return 0x1000b; }}")).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o"]).args([&library, &source]);
    assert!(cc.status().unwrap().success());
    library
}

fn refusal(path: &Path) -> LoadError {
    Library::load(Some(path), || panic!("a refused library was initialised")).unwrap_err()
}

#[test]
fn loads_one_good_library_and_keeps_signal_handlers() {
    let missing = refusal(Path::new("/nonexistent/libfabric.so")).to_string();
    assert!(missing.contains("/nonexistent/") && missing.contains("apt install"), "{missing}");
    assert!(matches!(refusal(&stub("unrelated")), LoadError::NotLibfabric { .. }));
    let old = stub("fi_version");
    assert!(refusal(&old).to_string().contains("is libfabric 1.11, but 1.17 or later"));

    let (before, mut initialised) = (handlers(), false);
    let path = env::var_os("RAILCAST_LIBFABRIC").map(PathBuf::from);
    let library = Library::load(path.as_deref(), || initialised = true).unwrap();
    assert!(initialised && library.version >= Version::OLDEST);
    assert_eq!(handlers(), before);

    for path in [None, Some(library.path.as_path())] {
        let again = Library::load(path, || panic!("initialised twice")).unwrap();
        assert!(ptr::eq(again, library));
    }
    assert!(matches!(refusal(&old), LoadError::AlreadyLoaded { .. }));
}
