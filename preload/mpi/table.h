/* Finds the layer's object behind one of the real MPI's handles, which are pointers in one MPI and ints in another. */
#ifndef MILLPOND_TABLE_H
#define MILLPOND_TABLE_H

#include <stddef.h>
#include <stdint.h>

struct slot {
    uintptr_t key;
    /* NULL in a free slot. */
    void *value;
};

/* Open addressing, at most half full. */
struct table {
    struct slot *slots;
    uint32_t mask, count;
};

/* One free slot, so that a lookup needs no test for an empty table. */
extern struct slot table_nothing;
#define TABLE_EMPTY {&table_nothing, 0, 0}

static inline uint32_t table_home(const struct table *table, uintptr_t key) {
    return (uint32_t)((uint64_t)key * 0x9e3779b97f4a7c15u >> 32) & table->mask;
}

static inline void *table_find(const struct table *table, uintptr_t key) {
    uint32_t at = table_home(table, key);
    while (table->slots[at].key != key && table->slots[at].value) at = (at + 1) & table->mask;
    return table->slots[at].value;
}

/* `key` must be new. */
void table_put(struct table *table, uintptr_t key, void *value);
/* Returns what was there, or NULL. */
void *table_remove(struct table *table, uintptr_t key);

#endif
