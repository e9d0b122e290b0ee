//! Whether this host has a network that only a special driver can use.

use std::fs;
use std::path::Path;

/// Every RDMA adapter shows in the first two: InfiniBand, RoCE, iWARP, EFA, Omni-Path and usNIC. Slingshot shows in the
/// third, and Cray's older networks in the last.
const FOLDERS: [&str; 4] = ["sys/class/infiniband", "dev/infiniband", "sys/class/cxi", "sys/class/gni"];
/// Omni-Path and True Scale, where only their own driver is loaded.
const FILES: [&str; 2] = ["dev/hfi1_0", "dev/ipath"];

/// Also true where sysfs is hidden, so that we cannot tell.
pub fn may_have_fabric(root: &Path) -> bool {
    let has_entries = |folder: &&str| fs::read_dir(root.join(folder)).is_ok_and(|mut entries| entries.next().is_some());
    !root.join("sys/class/net").is_dir()
        || FOLDERS.iter().any(has_entries)
        || FILES.iter().any(|file| root.join(file).exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loaded_driver_is_no_device_and_a_hidden_sysfs_is_no_proof() {
        let root = tempfile::tempdir().unwrap();
        let after_making = |folder: &str| {
            fs::create_dir_all(root.path().join(folder)).unwrap();
            may_have_fabric(root.path())
        };
        assert!(after_making("sys"));
        assert!(!after_making("sys/class/net"));
        assert!(!after_making("sys/class/infiniband"));
        assert!(after_making("sys/class/infiniband/mlx5_0"));
    }
}
