//! Carrying a context between threads, with a stand-in for the CUDA driver.

#![cfg(target_os = "linux")]

use std::ffi::{CString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::{fs, mem, thread};

use railcast_cuda::CurrentContext;

const DRIVER: &str = "
    #include <stdio.h>
    static __thread void *current;
    int cuCtxGetCurrent(void **context) { *context = current; return 0; }
    int cuCtxSetCurrent(void *context) { current = context; return 0; }
    int cuCtxGetDevice(int *device) { *device = (long)current; return !current; }
    int cuDeviceGetPCIBusId(char *text, int len, int device) {
        return snprintf(text, len, \"0000:%02X:00.0\", device) >= len;
    }
";

type Get = extern "C" fn(&mut usize) -> c_int;
type Set = extern "C" fn(usize) -> c_int;

fn load_driver() -> (Get, Set) {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("cuda.c"), DRIVER).unwrap();
    let arguments = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "cuda.so", "cuda.c"];
    assert!(Command::new("cc").args(arguments).current_dir(&dir).status().unwrap().success());
    let path = CString::new(dir.path().join("cuda.so").as_os_str().as_bytes()).unwrap();
    // SAFETY: the library is the one above, whose functions have these types.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        assert!(!handle.is_null());
        (
            mem::transmute::<*mut c_void, Get>(libc::dlsym(handle, c"cuCtxGetCurrent".as_ptr())),
            mem::transmute::<*mut c_void, Set>(libc::dlsym(handle, c"cuCtxSetCurrent".as_ptr())),
        )
    }
}

#[test]
fn another_thread_works_in_the_callers_context_and_gets_its_own_back() {
    assert_eq!(CurrentContext::get().enter(|| "no driver is needed"), "no driver is needed");
    assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));

    let (get, set) = load_driver();
    let current = move || {
        let mut context = 0;
        get(&mut context);
        context
    };
    let during_and_after = |context: CurrentContext| {
        let worker = thread::spawn(move || {
            set(1);
            (context.enter(current), current())
        });
        worker.join().unwrap()
    };
    assert_eq!(during_and_after(CurrentContext::get()), (1, 1), "the caller has no context");
    assert_eq!(CurrentContext::get().pci_address(), None);
    set(7);
    assert_eq!(CurrentContext::get().pci_address().unwrap(), "0000:07:00.0");
    assert_eq!(during_and_after(CurrentContext::get()), (7, 1));
}
