/* Where a write that has returned may still be lost. */
#define _GNU_SOURCE
#include "files_fragile.h"

#include <fcntl.h>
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
