//! The RDMA devices that the kernel knows. libfabric leaves out those that it cannot use, and does
//! not say why.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::Provider;
use crate::network::Network;

const RELAXED_ORDERING: &str = "libfabric does not ask for relaxed PCIe ordering. If bandwidth is \
    well under the link's, run `mlxconfig -d DEVICE set PCI_WR_ORDERING=1` as root, and reboot";
const TRAFFIC_CLASS: &str = "libfabric sets no RoCE traffic class. If the network has a lossless \
    queue, run `cma_roce_tos -d DEVICE -t TOS` as root, where TOS is 4 times that queue's DSCP";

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
    /// Its directory in sysfs.
    directory: PathBuf,
    /// Its kernel driver, unless it is made of software.
    driver: Option<String>,
}

impl Device {
    /// This host's devices, in order of name. Listing them needs no libfabric.
    pub fn all() -> Vec<Self> {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Vec<Self> {
        let describe = |entry: PathBuf| {
            let name = fs::read_to_string(entry.join("ibdev")).ok()?.trim().to_owned();
            let link = fs::read_link(entry.join("device/driver")).unwrap_or_default();
            let driver = link.file_name().map(|name| name.to_string_lossy().into_owned());
            let is_efa = driver.as_deref() == Some("efa");
            Some(Self {
                provider: if is_efa { Provider::Efa } else { Provider::Verbs },
                file: root.join("dev/infiniband").join(entry.file_name()?),
                directory: root.join("sys/class/infiniband").join(&name),
                driver,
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

    fn active_port(&self) -> Option<PathBuf> {
        let is_active = |port: &PathBuf| {
            fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE"))
        };
        children(&self.directory.join("ports")).filter(is_active).min()
    }

    /// What a verbs device's first active port is attached to.
    pub(crate) fn network(&self) -> Option<Network> {
        if self.provider != Provider::Verbs {
            return None;
        }
        Network::of(&self.active_port()?)
    }

    /// The settings of the host that this device may need for its full speed. The verbs provider
    /// asks for neither, and an ordinary user cannot tell whether they have been made.
    pub fn tuning(&self) -> Vec<&'static str> {
        let mut advice = Vec::new();
        if self.driver.as_deref() == Some("mlx5_core") {
            advice.push(RELAXED_ORDERING);
        }
        if self.driver.is_some() && self.network().is_some_and(|network| network.is_ethernet()) {
            advice.push(TRAFFIC_CLASS);
        }
        advice
    }

    /// Given that libfabric does not offer this device: the likeliest cause, and its cure.
    pub fn why_not_offered(&self) -> String {
        let Self { name, provider, file, .. } = self;
        let (opened, file) = (File::options().read(true).write(true).open(file), file.display());
        let why = match opened {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                format!("there is no {file}; a container must be given it")
            }
            Err(error) => format!("cannot open {file}: {error}; let this user read and write it"),
            Ok(_) if self.active_port().is_none() => {
                "none of its ports is active; see `rdma link`".into()
            }
            Ok(_) => format!(
                "libfabric has no usable offer for it; it needs {}; FI_LOG_LEVEL=info shows more",
                match provider {
                    Provider::Efa => "libfabric's efa provider and rdma-core's efa driver",
                    _ =>
                        "an IP address (IPoIB on InfiniBand), libfabric's verbs provider and \
                          its rdma-core driver",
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
        assert_eq!(efa.network(), None);
    }

    #[test]
    fn hardware_is_given_the_tuning_that_its_driver_and_network_call_for() {
        let directory = tempfile::tempdir().unwrap();
        let port = directory.path().join("ports/1");
        fs::create_dir_all(port.join("gids")).unwrap();
        let write = |name, text| fs::write(port.join(name), text).unwrap();
        write("state", "4: ACTIVE");
        write("rate", "400 Gb/sec (4X NDR)");
        write("gids/0", "fe80:0000:0000:0000:a088:c203:0001:0002");
        write("sm_lid", "0x1");
        let tuning = |driver: Option<&str>| {
            let device = Device {
                name: "device0".into(),
                provider: Provider::Verbs,
                file: PathBuf::new(),
                directory: directory.path().into(),
                driver: driver.map(Into::into),
            };
            device.tuning()
        };
        write("link_layer", "InfiniBand");
        assert_eq!(tuning(Some("mlx5_core")), [RELAXED_ORDERING]);
        write("link_layer", "Ethernet");
        assert_eq!(tuning(Some("mlx5_core")), [RELAXED_ORDERING, TRAFFIC_CLASS]);
        assert_eq!(tuning(Some("bnxt_en")), [TRAFFIC_CLASS]);
        assert!(tuning(None).is_empty(), "Soft-RoCE");
    }
}
