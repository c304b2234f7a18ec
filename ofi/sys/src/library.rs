//! Loads libfabric, once for the process.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{fmt, mem, ptr};

use crate::signals::preserving_handlers;
use crate::{FI_PROV_ATTR_ONLY, fi_fabric_attr, fi_info, fid_fabric};

const SYSTEM_LIBRARY: &str =
    if cfg!(target_os = "macos") { "libfabric.1.dylib" } else { "libfabric.so.1" };
/// Where Homebrew puts it on Apple's chips. The loader does not look there.
const HOMEBREW_LIBRARY: &str = "/opt/homebrew/lib/libfabric.1.dylib";

static LOADED: OnceLock<Library> = OnceLock::new();

/// A release of libfabric, or of its API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias = "FI_VERSION")]
pub struct Version(u32);

impl Version {
    /// The release that the bindings come from.
    pub const OLDEST: Self = Self::new(1, 17);

    /// The release `major.minor`.
    pub const fn new(major: u16, minor: u16) -> Self {
        Self((major as u32) << 16 | minor as u32)
    }

    /// The form that libfabric's calls take.
    pub const fn packed(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 >> 16, self.0 & 0xffff)
    }
}

/// Why libfabric could not be loaded.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the fields")]
pub enum LoadError {
    /// The library, or one that it needs, was not found.
    #[error(
        "cannot load libfabric ({reason}); install it with `apt install libfabric1`, \
         `dnf install libfabric`, `brew install libfabric` or \
         `conda install -c conda-forge libfabric`"
    )]
    Missing { reason: String },
    /// The file is some other library.
    #[error("{} is not libfabric: it lacks {symbol}", path.display())]
    NotLibfabric { path: PathBuf, symbol: String },
    /// The library predates [`Version::OLDEST`].
    #[error("{} is libfabric {version}, but {} or later is needed", path.display(), Version::OLDEST)]
    TooOld { path: PathBuf, version: Version },
    /// Another copy was loaded earlier.
    #[error(
        "cannot load libfabric from {}: this process already uses {}",
        wanted.display(),
        loaded.display()
    )]
    AlreadyLoaded { wanted: PathBuf, loaded: PathBuf },
}

/// The functions that libfabric exports. It is never unloaded.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each function has a manual page")]
pub struct Library {
    /// The file that was loaded, with links resolved.
    pub path: PathBuf,
    /// Its release.
    pub version: Version,
    pub fi_getinfo: unsafe extern "C" fn(
        version: u32,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const fi_info,
        info: *mut *mut fi_info,
    ) -> c_int,
    pub fi_dupinfo: unsafe extern "C" fn(info: *const fi_info) -> *mut fi_info,
    pub fi_freeinfo: unsafe extern "C" fn(info: *mut fi_info),
    pub fi_fabric: unsafe extern "C" fn(
        attr: *mut fi_fabric_attr,
        fabric: *mut *mut fid_fabric,
        context: *mut c_void,
    ) -> c_int,
    fi_strerror: unsafe extern "C" fn(code: c_int) -> *const c_char,
}

impl Library {
    /// Loads and initialises the library at `path`. Without a path, that is the library loaded
    /// earlier, or else the system's.
    ///
    /// `before_init` runs once in the process, just before libfabric reads its variables.
    /// Signal handlers are left as this call found them, so do not install one while it runs.
    pub fn load(
        path: Option<&Path>,
        before_init: impl FnOnce(),
    ) -> Result<&'static Self, LoadError> {
        static LOADING: Mutex<()> = Mutex::new(());
        let _alone = LOADING.lock().unwrap_or_else(PoisonError::into_inner);
        match (Self::loaded(), path) {
            (Some(library), Some(wanted)) if !library.is_at(wanted) => {
                Err(LoadError::AlreadyLoaded {
                    wanted: wanted.to_owned(),
                    loaded: library.path.clone(),
                })
            }
            (Some(library), _) => Ok(library),
            (None, _) => {
                let homebrew = Some(Path::new(HOMEBREW_LIBRARY)).filter(|path| path.exists());
                let path = path.or(homebrew).unwrap_or(Path::new(SYSTEM_LIBRARY));
                let library = preserving_handlers(|| Self::open(path))?;
                before_init();
                preserving_handlers(|| library.initialise());
                Ok(LOADED.get_or_init(|| library))
            }
        }
    }

    /// The library, once [`Self::load`] has succeeded.
    pub fn loaded() -> Option<&'static Self> {
        LOADED.get()
    }

    /// The text for a positive error code.
    #[doc(alias = "fi_strerror")]
    pub fn describe(&self, code: c_int) -> String {
        // SAFETY: every code, known or not, has a C string.
        let text = unsafe { CStr::from_ptr((self.fi_strerror)(code)) };
        text.to_string_lossy().into_owned()
    }

    fn open(path: &Path) -> Result<Self, LoadError> {
        let object = SharedObject::open(path)?;
        // SAFETY: each symbol is given the type that `fabric.h` declares for that version of it.
        unsafe {
            let fi_version: extern "C" fn() -> u32 =
                object.function(c"fi_version", c"FABRIC_1.0")?;
            let version = Version(fi_version());
            let path = file_containing(fi_version as *const c_void).unwrap_or(path.to_owned());
            if version < Version::OLDEST {
                return Err(LoadError::TooOld { path, version });
            }
            Ok(Self {
                path,
                version,
                fi_getinfo: object.function(c"fi_getinfo", c"FABRIC_1.3")?,
                fi_dupinfo: object.function(c"fi_dupinfo", c"FABRIC_1.3")?,
                fi_freeinfo: object.function(c"fi_freeinfo", c"FABRIC_1.3")?,
                fi_fabric: object.function(c"fi_fabric", c"FABRIC_1.1")?,
                fi_strerror: object.function(c"fi_strerror", c"FABRIC_1.0")?,
            })
        }
    }

    /// The first query, of any kind, loads and starts every provider.
    fn initialise(&self) {
        let (api, mut list) = (Version::OLDEST.packed(), ptr::null_mut());
        let (node, service, hints) = (ptr::null(), ptr::null(), ptr::null());
        // SAFETY: node, service and hints are optional, and the list is ours to free.
        unsafe {
            if (self.fi_getinfo)(api, node, service, FI_PROV_ATTR_ONLY, hints, &mut list) == 0 {
                (self.fi_freeinfo)(list);
            }
        }
    }

    fn is_at(&self, path: &Path) -> bool {
        SharedObject::already_open(path).is_some_and(|object| {
            // SAFETY: any function's address may be held as a pointer.
            let ours = unsafe { object.function::<*const c_void>(c"fi_strerror", c"FABRIC_1.0") };
            ours.is_ok_and(|address| address == self.fi_strerror as *const c_void)
        })
    }
}

/// Never closed: providers leave threads and exit handlers behind.
struct SharedObject<'a> {
    handle: *mut c_void,
    path: &'a Path,
}

impl<'a> SharedObject<'a> {
    fn open(path: &'a Path) -> Result<Self, LoadError> {
        Self::dlopen(path, 0).map_err(|reason| LoadError::Missing { reason })
    }

    fn already_open(path: &'a Path) -> Option<Self> {
        Self::dlopen(path, libc::RTLD_NOLOAD).ok()
    }

    fn dlopen(path: &'a Path, flags: c_int) -> Result<Self, String> {
        let name = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: the name is a C string, and whoever chose the library vouches for its constructors.
        let handle = unsafe { libc::dlopen(name.as_ptr(), flags | libc::RTLD_NOW) };
        if !handle.is_null() {
            return Ok(Self { handle, path });
        }
        // SAFETY: `dlerror` gives null, or a C string that lasts until this thread's next `dl*` call.
        let reason = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text)) };
        Err(reason.unwrap_or(&name).to_string_lossy().into_owned())
    }

    /// # Safety
    /// `F` must be a pointer that fits the function's declaration.
    unsafe fn function<F>(&self, name: &CStr, version: &CStr) -> Result<F, LoadError> {
        // SAFETY: the handle is open, and the names are C strings.
        #[cfg(target_env = "gnu")]
        let address = unsafe { libc::dlvsym(self.handle, name.as_ptr(), version.as_ptr()) };
        // SAFETY: as above. The newest version serves too, since structs only grow at their ends.
        #[cfg(not(target_env = "gnu"))]
        let address = unsafe { libc::dlsym(self.handle, name.as_ptr()) };
        if address.is_null() {
            return Err(LoadError::NotLibfabric {
                path: self.path.to_owned(),
                symbol: format!("{}@{}", name.to_string_lossy(), version.to_string_lossy()),
            });
        }
        // SAFETY: the caller chose `F` to fit.
        Ok(unsafe { mem::transmute_copy(&address) })
    }
}

fn file_containing(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: zeros are a valid `Dl_info`, and on success it names the file with a C string.
    let name = unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        (libc::dladdr(address, &mut found) != 0).then(|| CStr::from_ptr(found.dli_fname))?
    };
    Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize().ok()
}
