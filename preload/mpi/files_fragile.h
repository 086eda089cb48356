#ifndef MILLPOND_FILES_FRAGILE_H
#define MILLPOND_FILES_FRAGILE_H

#include <stdbool.h>

/* Whether a write to this file can be lost with its process or its node while the file remains. A logged write is
 * never made again, so there it must be synced first. */
bool files_is_fragile(int fd);

/* For a file that ranks on several nodes share. An NFS client reads stale pages, and writes whole ones back over the
 * bytes of other nodes. A lock would prevent that too, but a lost node would keep it. */
void files_bypass_nfs_cache(int fd);

#endif
