/* A distant peer for kernels without netem. What is sent into the device tun0 comes back after a delay, with its two
 * addresses swapped, which changes no checksum. So a connection to any neighbour on tun0 reaches this host.
 * Started as: PROGRAM MILLISECONDS_EACH_WAY */
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sys/ioctl.h>

#include "ranks.h"

enum { PACKETS_MAX = 1024, PACKET_BYTES_MAX = 65536, SOURCE_AT = 12, DESTINATION_AT = 16 };

static struct packet {
    double due;
    ssize_t len;
    unsigned char bytes[PACKET_BYTES_MAX];
} packets[PACKETS_MAX];

static void swap_addresses(unsigned char *header)
{
    unsigned char source[4];
    memcpy(source, header + SOURCE_AT, 4);
    memcpy(header + SOURCE_AT, header + DESTINATION_AT, 4);
    memcpy(header + DESTINATION_AT, source, 4);
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2, "run this through `make bench-staging`");
    struct ifreq device = {.ifr_name = "tun0", .ifr_flags = IFF_TUN | IFF_NO_PI};
    int tun = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    SYSTEM(tun >= 0 && ioctl(tun, TUNSETIFF, &device) == 0);
    puts("ready");
    fflush(stdout);
    for (size_t taken = 0, sent = 0;;) {
        int is_waiting = sent < taken;
        poll(&(struct pollfd){tun, taken - sent < PACKETS_MAX ? POLLIN : 0, 0}, 1, is_waiting ? 1 : -1);
        for (struct packet *next; taken - sent < PACKETS_MAX; taken += next->bytes[0] >> 4 == 4) {
            next = &packets[taken % PACKETS_MAX];
            if ((next->len = read(tun, next->bytes, PACKET_BYTES_MAX)) <= 0)
                break;
            next->due = now() + atof(argv[1]) / 1000;
            swap_addresses(next->bytes);
        }
        for (struct packet *next; sent < taken && (next = &packets[sent % PACKETS_MAX])->due <= now(); sent++)
            SYSTEM(write(tun, next->bytes, next->len) == next->len);
    }
}
