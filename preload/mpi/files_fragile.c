/* Where a write that has returned may still be lost, or be undone by another node's. */
#define _GNU_SOURCE
#include "files_fragile.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

bool files_is_fragile(int fd) {
    /* To the kernel, a descriptor that the buffer serves under --posix is only a path. */
    long flags = syscall(SYS_fcntl, fd, F_GETFL);
    if (flags >= 0 && (flags & O_PATH)) return true;
    /* NFS, Lustre, GPFS, BeeGFS, CephFS, PanFS and SMB. */
    static const uint32_t kinds[] = {0x6969, 0x0bd00bd0, 0x47504653, 0x19830326, 0x00c36400, 0xaad7aaea, 0xfe534d42};
    struct statfs system;
    if (fstatfs(fd, &system) != 0) return false;
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if ((uint32_t)system.f_type == kinds[i]) return true;
    return false;
}

void files_bypass_nfs_cache(int fd) {
    struct statfs system;
    if (fstatfs(fd, &system) != 0 || system.f_type != NFS_SUPER_MAGIC) return;
    /* NFS asks for no alignment. The kernel refuses this for a descriptor that the buffer serves. */
    syscall(SYS_fcntl, fd, F_SETFL, syscall(SYS_fcntl, fd, F_GETFL) | O_DIRECT);
}
