/* The few calls of Apple's libSystem that the probe makes, answered from Linux's /proc.
 * Layouts and return values are those of <sys/resource.h>, <sys/proc_info.h>, <malloc/malloc.h>
 * and libproc. Every field that the probe has no use for is filled with junk. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { JUNK = 0x5a, PROC_PIDLISTFDS = 1, PROC_PIDTASKINFO = 4, RUSAGE_INFO_V4 = 4 };

struct usage {
    uint8_t uuid[16];
    uint64_t user_time, system_time, pkg_idle_wkups, interrupt_wkups, pageins, wired_size;
    uint64_t resident_size, phys_footprint, proc_start_abstime, proc_exit_abstime;
    uint64_t child_user_time, child_system_time, child_pkg_idle_wkups, child_interrupt_wkups;
    uint64_t child_pageins, child_elapsed_abstime, diskio_bytesread, diskio_byteswritten;
    uint64_t qos_default, qos_maintenance, qos_background, qos_utility, qos_legacy;
    uint64_t qos_user_initiated, qos_user_interactive, billed_system_time, serviced_system_time;
    uint64_t logical_writes, lifetime_max_phys_footprint, instructions, cycles, billed_energy;
    uint64_t serviced_energy, interval_max_phys_footprint, runnable_time;
};

struct task {
    uint64_t virtual_size, resident_size, total_user, total_system, threads_user, threads_system;
    int32_t policy, faults, pageins, cow_faults, messages_sent, messages_received;
    int32_t syscalls_mach, syscalls_unix, csw, threadnum, numrunning, priority;
};

struct descriptor {
    int32_t fd;
    uint32_t type;
};

struct statistics {
    unsigned blocks_in_use;
    size_t size_in_use, max_size_in_use, size_allocated;
};

static char *contents(char text[8192], const char *pattern, int pid) {
    snprintf(text, 8192, pattern, pid);
    int file = open(text, O_RDONLY);
    ssize_t length = read(file, text, 8191);
    close(file);
    text[length > 0 ? length : 0] = 0;
    return text;
}

static uint64_t status(int pid, const char *name) {
    char text[8192], *line = strstr(contents(text, "/proc/%d/status", pid), name);
    return line ? strtoull(line + strlen(name), NULL, 10) : 0;
}

/* The fake torch.mps writes here what Metal holds: in the footprint, and not resident. */
static uint64_t metal_bytes(int pid) {
    char text[8192];
    return strtoull(contents(text, "metal-%d", pid), NULL, 10);
}

int proc_pid_rusage(int pid, int flavor, struct usage *usage) {
    if (flavor != RUSAGE_INFO_V4 || !status(pid, "\nPid:")) {
        errno = flavor != RUSAGE_INFO_V4 ? EINVAL : ESRCH;
        return -1;
    }
    memset(usage, JUNK, sizeof *usage);
    uint64_t code = status(pid, "RssFile:"), metal = metal_bytes(pid);
    usage->phys_footprint = (status(pid, "RssAnon:") + status(pid, "RssShmem:")) * 1024 + metal;
    usage->interval_max_phys_footprint = (status(pid, "VmHWM:") - code) * 1024 + metal;
    return 0;
}

int proc_reset_footprint_interval(int pid) {
    int file = open("/proc/self/clear_refs", O_WRONLY);
    int failed = pid != getpid() || write(file, "5", 1) != 1;
    close(file);
    return -failed;
}

/* Returns the bytes that it filled in, and 0 on failure. */
int proc_pidinfo(int pid, int flavor, uint64_t argument, void *buffer, int size) {
    if (flavor == PROC_PIDTASKINFO && size >= (int)sizeof(struct task)) {
        memset(buffer, JUNK, sizeof(struct task));
        ((struct task *)buffer)->threadnum = status(pid, "Threads:");
        return sizeof(struct task);
    }
    if (flavor != PROC_PIDLISTFDS || argument) return 0;
    struct descriptor *next = buffer, *end = next + size / sizeof *next;
    for (int fd = 0; fd < 512 && next < end; fd++)
        if (fcntl(fd, F_GETFD) != -1) *next++ = (struct descriptor){fd, JUNK};
    return (char *)next - (char *)buffer;
}

/* Takes a size in bytes, but returns a count. */
int proc_listchildpids(int parent, int *pids, int size) {
    DIR *all = opendir("/proc");
    int count = 0;
    for (struct dirent *entry; all && (entry = readdir(all)) && count < size / (int)sizeof *pids;) {
        int pid = atoi(entry->d_name);
        if (pid && status(pid, "PPid:") == (uint64_t)parent) pids[count++] = pid;
    }
    if (all) closedir(all);
    return count;
}

void malloc_zone_statistics(void *zone, struct statistics *statistics) {
    memset(statistics, JUNK, sizeof *statistics);
    if (!zone) statistics->size_in_use = mallinfo2().uordblks + mallinfo2().hblkhd;
}
