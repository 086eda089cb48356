/* The notes that calls on files leave in the rank's log, and their keys. */
#include "files.h"

/* A note is its result and its position, then its data. */
#define HEAD_BYTES (2 * sizeof(int64_t))

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
    return hash ^ hash >> 29;
}

uint64_t key_of(enum deed deed, uint64_t subject, uint64_t detail) {
    return (mix(mix(mix(~0ull, deed), subject), detail) << 1 | (deed >= DEED_CREATE)) ?: 2;
}

static uint64_t mix_text(uint64_t hash, const char *text) {
    do hash = mix(hash, (unsigned char)*text);
    while (*text++);
    return hash;
}

uint64_t key_at(enum deed deed, const char *path, const char *other, uint64_t detail) {
    return key_of(deed, mix_text(mix_text(mix(~0ull, replay_tick()), path), other ?: ""), detail);
}

enum replay_found note_find(uint64_t key, struct note *note) {
    const void *logged;
    uint64_t bytes;
    enum replay_found found = replay_find(key, &logged, &bytes);
    *note = (struct note){0};
    if (found != REPLAY_LOGGED) return found;
    memcpy(note, logged, HEAD_BYTES);
    note->data = (const char *)logged + HEAD_BYTES;
    note->bytes = bytes - HEAD_BYTES;
    return found;
}

int64_t note_keep(uint64_t key, struct note note) {
    char *whole = layer_allocate(HEAD_BYTES + note.bytes);
    memcpy(whole, &note, HEAD_BYTES);
    if (note.bytes) memcpy(whole + HEAD_BYTES, note.data, note.bytes);
    replay_note(key, whole, HEAD_BYTES + note.bytes);
    free(whole);
    return note.result;
}

bool note_intent(uint64_t key, int64_t *state) {
    struct note note;
    key = key_of(DEED_INTEND, key, 0);
    bool is_logged = note_find(key, &note) == REPLAY_LOGGED;
    *state = is_logged ? note.result : note_keep(key, (struct note){.result = *state});
    return is_logged;
}

int64_t note_look(uint64_t key, enum replay_found found, struct note note, void *out, uint64_t bytes) {
    if (found == REPLAY_LOGGED && bytes && note.bytes == bytes) memcpy(out, note.data, bytes);
    if (found == REPLAY_NEW) note_keep(key, (struct note){note.result, 0, out, note.result < 0 ? 0 : bytes});
    return note.result;
}
