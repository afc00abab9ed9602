// Imitates file systems that a test machine does not have. Load it with LD_PRELOAD, and set some of these variables:
//
//   ODD_FOLDER         The folder that it applies to.
//   ODD_BYTES          The size of the disk. The files directly in the folder use it up.
//   ODD_NO_RENAME      rename() fails, as on the mount of an object store.
//   ODD_LOCAL_LOCKS    No lock of another process is seen, as when locks are local to a node.
//   ODD_OTHER_MACHINE  A file that stands in for the kernel's boot id, so that other processes seem to be far away.
//   ODD_NFS            The disk says that it is NFS. A file that was once missing stays so, and what pwrite() writes is
//                      seen by others only after fdatasync().
//   ODD_LOOKUPS        A file that gets one byte for each look-up by name in the folder.
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, readability-identifier-naming)
#define NEXT(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

enum { kPathBytes = 4096, kMostMissing = 64 };

static int IsInFolder(const char* path) {
  const char* folder = getenv("ODD_FOLDER");
  return folder != NULL && strncmp(path, folder, strlen(folder)) == 0;
}

static int IsOpenInFolder(int fd) {
  char link[64], path[kPathBytes] = {0};
  snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
  return readlink(link, path, sizeof(path) - 1) > 0 && IsInFolder(path);
}

static long FreeBytes(void) {
  long left = strtol(getenv("ODD_BYTES"), NULL, 10);
  DIR* folder = opendir(getenv("ODD_FOLDER"));
  if (folder == NULL) return left;
  struct stat status;
  for (const struct dirent* entry = readdir(folder); entry != NULL; entry = readdir(folder)) {
    if (fstatat(dirfd(folder), entry->d_name, &status, 0) == 0 && S_ISREG(status.st_mode)) left -= status.st_size;
  }
  closedir(folder);
  return left > 0 ? left : 0;
}

static void CountLookUp(const char* path) {
  if (getenv("ODD_LOOKUPS") == NULL || !IsInFolder(path)) return;
  const long log = syscall(SYS_openat, AT_FDCWD, getenv("ODD_LOOKUPS"), O_WRONLY | O_APPEND | O_CREAT, 0666);
  syscall(SYS_write, log, ".", 1);
  syscall(SYS_close, log);
}

int statvfs(const char* path, struct statvfs* disk) {
  const int result = NEXT(statvfs)(path, disk);
  if (result != 0 || getenv("ODD_BYTES") == NULL || !IsInFolder(path)) return result;
  disk->f_frsize = 1;
  disk->f_blocks = strtol(getenv("ODD_BYTES"), NULL, 10) + 1;
  disk->f_bavail = FreeBytes();
  return 0;
}

int fstatfs(int fd, struct statfs* disk) {
  const int result = NEXT(fstatfs)(fd, disk);
  if (getenv("ODD_NFS") != NULL && IsOpenInFolder(fd)) disk->f_type = NFS_SUPER_MAGIC;
  return result;
}

ssize_t write(int fd, const void* bytes, size_t size) {
  if (getenv("ODD_BYTES") != NULL && size > 0 && IsOpenInFolder(fd)) {
    const size_t left = FreeBytes();
    if (left == 0) return errno = ENOSPC, -1;
    size = size < left ? size : left;
  }
  return NEXT(write)(fd, bytes, size);
}

static struct {
  int fd;
  size_t size;
  char bytes[1 << 16];
} cached = {.fd = -1};

ssize_t pwrite(int fd, const void* bytes, size_t size, off_t offset) {
  if (getenv("ODD_NFS") == NULL || offset != 0 || size > sizeof(cached.bytes) || !IsOpenInFolder(fd))
    return NEXT(pwrite)(fd, bytes, size, offset);
  cached.fd = fd;
  cached.size = size;
  memcpy(cached.bytes, bytes, size);
  return (ssize_t)size;
}

int fdatasync(int fd) {
  if (fd == cached.fd && NEXT(pwrite)(fd, cached.bytes, cached.size, 0) < 0) return -1;
  return NEXT(fdatasync)(fd);
}

int open(const char* path, int flags, ...) {
  static char missing[kMostMissing][kPathBytes];
  static int count;
  va_list arguments;
  va_start(arguments, flags);
  const int mode = (flags & O_CREAT) != 0 ? va_arg(arguments, int) : 0;
  va_end(arguments);
  CountLookUp(path);
  const int remembers = getenv("ODD_NFS") != NULL && (flags & O_CREAT) == 0 && IsInFolder(path);
  for (int i = 0; remembers && i < count; ++i) {
    if (strcmp(missing[i], path) == 0) return errno = ENOENT, -1;
  }
  const int fd = NEXT(open)(path, flags, mode);
  if (remembers && fd < 0 && errno == ENOENT && count < kMostMissing)
    snprintf(missing[count++], kPathBytes, "%s", path);
  return fd;
}

int stat(const char* path, struct stat* status) {
  CountLookUp(path);
  return NEXT(stat)(path, status);
}

FILE* fopen64(const char* path, const char* mode) {
  const int is_boot_id = getenv("ODD_OTHER_MACHINE") != NULL && strstr(path, "/boot_id") != NULL;
  return NEXT(fopen64)(is_boot_id ? getenv("ODD_OTHER_MACHINE") : path, mode);
}

int rename(const char* from, const char* to) {
  if (getenv("ODD_NO_RENAME") != NULL && IsInFolder(to)) return errno = ENOSYS, -1;
  return NEXT(rename)(from, to);
}

int fcntl(int fd, int command, ...) {
  va_list arguments;
  va_start(arguments, command);
  void* argument = va_arg(arguments, void*);
  va_end(arguments);
  if (getenv("ODD_LOCAL_LOCKS") == NULL || (command != F_OFD_GETLK && command != F_OFD_SETLK))
    return NEXT(fcntl)(fd, command, argument);
  if (command == F_OFD_GETLK) ((struct flock*)argument)->l_type = F_UNLCK;
  return 0;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, readability-identifier-naming)
