//! What kind of file system a folder is on.

use std::{io, path::Path};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    Memory,
    /// Another machine's, or possibly so.
    Network,
    Disk,
    Unknown,
}

/// By the numbers that `statfs` gives them.
const KNOWN: [(u32, &str, Medium); 19] = [
    (0x0102_1994, "tmpfs", Medium::Memory),
    (0x8584_58f6, "ramfs", Medium::Memory),
    (0x6969, "NFS", Medium::Network),
    (0x0bd0_0bd0, "Lustre", Medium::Network),
    (0x4750_4653, "GPFS", Medium::Network),
    (0x1983_0326, "BeeGFS", Medium::Network),
    (0x00c3_6400, "Ceph", Medium::Network),
    (0xaad7_aaea, "PanFS", Medium::Network),
    (0x517b, "SMB", Medium::Network),
    (0xff53_4d42, "CIFS", Medium::Network),
    (0xfe53_4d42, "SMB2", Medium::Network),
    (0x0102_1997, "9P", Medium::Network),
    (0x6573_5546, "FUSE", Medium::Network),
    (0xef53, "ext4", Medium::Disk),
    (0x5846_5342, "XFS", Medium::Disk),
    (0x9123_683e, "Btrfs", Medium::Disk),
    (0x2fc1_2fc1, "ZFS", Medium::Disk),
    (0xf2f5_2010, "F2FS", Medium::Disk),
    (0x794c_7630, "overlayfs", Medium::Disk),
];

#[derive(Clone, Copy, Debug)]
pub struct FileSystem {
    pub name: &'static str,
    pub medium: Medium,
    pub free_bytes: u64,
    pub name_bytes_max: u64,
}

impl FileSystem {
    /// The one that has this folder, or will have it once it is made.
    pub fn of(folder: &Path) -> io::Result<Self> {
        let about =
            rustix::fs::statfs(folder.ancestors().find(|path| path.exists()).unwrap_or(".".as_ref()))?;
        let known = KNOWN.into_iter().find(|known| known.0 == about.f_type as u32);
        let (_, name, medium) = known.unwrap_or((0, "an unknown file system", Medium::Unknown));
        let free_bytes = about.f_bavail.saturating_mul(about.f_bsize as u64);
        Ok(Self { name, medium, free_bytes, name_bytes_max: about.f_namelen as u64 })
    }

    /// Whether the one that has this path is certainly this machine's alone.
    pub fn is_local(path: &Path) -> bool {
        Self::of(path).is_ok_and(|own| matches!(own.medium, Medium::Memory | Medium::Disk))
    }

    /// Whether it checksums its blocks. A page that changes during a direct write then becomes unreadable.
    pub(crate) fn sums_blocks(path: &Path) -> bool {
        Self::of(path).is_ok_and(|own| matches!(own.name, "Btrfs" | "ZFS"))
    }
}
