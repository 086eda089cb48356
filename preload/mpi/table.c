#include <stdlib.h>
#include <string.h>

#include "layer.h"

struct slot table_nothing;

static uint32_t place_of(const struct table *table, uintptr_t key) {
    uint32_t at = table_home(table, key);
    while (table->slots[at].key != key && table->slots[at].value) at = (at + 1) & table->mask;
    return at;
}

static void grow(struct table *table) {
    struct table old = *table;
    size_t slots = old.mask ? 2 * ((size_t)old.mask + 1) : 64;
    table->slots = memset(layer_allocate(slots * sizeof(struct slot)), 0, slots * sizeof(struct slot));
    table->mask = (uint32_t)(slots - 1);
    if (!old.mask) return;
    for (size_t at = 0; at <= old.mask; at++)
        if (old.slots[at].value) table->slots[place_of(table, old.slots[at].key)] = old.slots[at];
    free(old.slots);
}

void table_put(struct table *table, uintptr_t key, void *value) {
    if (table->count >= table->mask / 2) grow(table);
    struct slot *slot = &table->slots[place_of(table, key)];
    if (slot->value) layer_stop("this MPI gave one handle to two objects, so the layer cannot tell them apart");
    *slot = (struct slot){key, value};
    table->count++;
}

void *table_remove(struct table *table, uintptr_t key) {
    uint32_t hole = place_of(table, key), mask = table->mask;
    void *value = table->slots[hole].value;
    if (!value) return NULL;
    /* A search stops at a free slot, so move back every entry whose search would cross this one. */
    for (uint32_t at = (hole + 1) & mask; table->slots[at].value; at = (at + 1) & mask) {
        if (((at - table_home(table, table->slots[at].key)) & mask) < ((at - hole) & mask)) continue;
        table->slots[hole] = table->slots[at];
        hole = at;
    }
    table->slots[hole] = (struct slot){0, NULL};
    table->count--;
    return value;
}
