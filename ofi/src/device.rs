//! The RDMA devices that the kernel knows. libfabric leaves out those that it cannot use, and does
//! not say why.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::Provider;

/// An RDMA device, usable or not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Device {
    /// Its name, as `ibv_devices` shows it.
    pub name: String,
    /// The provider that would drive it.
    pub provider: Provider,
    /// Its file under `/dev`.
    file: PathBuf,
    /// Its ports' directory in sysfs.
    ports: PathBuf,
}

impl Device {
    /// This host's devices, in order of name. Listing them needs no libfabric.
    pub fn all() -> Vec<Self> {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Vec<Self> {
        let describe = |entry: PathBuf| {
            let name = fs::read_to_string(entry.join("ibdev")).ok()?.trim().to_owned();
            let is_efa =
                fs::read_link(entry.join("device/driver")).is_ok_and(|d| d.ends_with("efa"));
            Some(Self {
                provider: if is_efa { Provider::Efa } else { Provider::Verbs },
                file: root.join("dev/infiniband").join(entry.file_name()?),
                ports: root.join("sys/class/infiniband").join(&name).join("ports"),
                name,
            })
        };
        let entries = children(&root.join("sys/class/infiniband_verbs"));
        let mut devices: Vec<_> = entries.filter_map(describe).collect();
        devices.sort_by(|a, b| a.name.cmp(&b.name));
        devices
    }

    /// A container sees all of its host's devices in sysfs, but has only those in `/dev`.
    pub fn is_present(&self) -> bool {
        self.file.exists()
    }

    /// Given that libfabric does not offer this device: the likeliest cause, and its cure.
    pub fn why_not_offered(&self) -> String {
        let Self { name, provider, file, ports } = self;
        let is_active = |port: PathBuf| {
            fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE"))
        };
        let (opened, file) = (File::options().read(true).write(true).open(file), file.display());
        let why = match opened {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                format!("there is no {file}; a container must be given it")
            }
            Err(error) => format!("cannot open {file}: {error}; let this user read and write it"),
            Ok(_) if !children(ports).any(is_active) => {
                "none of its ports is active; see `rdma link`".into()
            }
            Ok(_) => format!(
                "libfabric does not offer it; it needs {}; FI_LOG_LEVEL=info shows more",
                match provider {
                    Provider::Efa => "libfabric's efa provider and rdma-core's efa driver",
                    _ => "an IP address, libfabric's verbs provider and its rdma-core driver",
                }
            ),
        };
        format!("{name} is passed over: {why}")
    }
}

fn children(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_device_has_its_provider_and_its_own_reason() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        for (number, name) in ["mlx5_1", "mlx5_0", "rdmap79s0"].into_iter().enumerate() {
            write(&format!("sys/class/infiniband_verbs/uverbs{number}/ibdev"), name);
        }
        write("sys/class/infiniband_verbs/abi_version", "6");
        write("dev/infiniband/uverbs0", "");
        write("sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN");
        write("dev/infiniband/uverbs2", "");
        write("sys/class/infiniband/rdmap79s0/ports/1/state", "4: ACTIVE");
        let efa = root.path().join("sys/class/infiniband_verbs/uverbs2/device");
        fs::create_dir(&efa).unwrap();
        std::os::unix::fs::symlink("../bus/pci/drivers/efa", efa.join("driver")).unwrap();

        let [absent, down, efa] = &Device::under(root.path())[..] else { panic!("not three") };
        assert_eq!((absent.is_present(), absent.provider), (false, Provider::Verbs));
        assert_eq!((efa.is_present(), efa.provider), (true, Provider::Efa));
        assert!(absent.why_not_offered().starts_with("mlx5_0 is passed over: there is no "));
        assert!(down.why_not_offered().contains("none of its ports is active"));
        assert!(efa.why_not_offered().contains("rdma-core's efa driver"));
    }
}
