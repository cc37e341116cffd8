/* Decides what a model's name means, which files it needs, and whether the cache or the hub supplies them. */
#include "common/log.h"
#include "common/util.h"
#include "model/checkpoint/files.h"
#include "model/checkpoint/hub.h"
#include "model/checkpoint/hub/download.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define WORD_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-."
#define CONFIG "config.json"
#define WEIGHTS "model.safetensors"
#define INDEX "model.safetensors.index.json"

enum { MAX_WORD_LENGTH = 200 };

/* The optional files arrive first, so a snapshot that has the required ones has everything. */
static const char *const optional_files[] = {"generation_config.json", "tokenizer_config.json", "chat_template.jinja",
                                             "chat_template.json"};
static const char *const required_files[] = {CONFIG, "tokenizer.json"};

typedef struct {
    const char *revision;
    hub_files which;
    hub_cache cache;
    hub_remote *remote;
    hub_hash commit;
    VEC(hub_file) wanted; /* Described, and not yet downloaded. */
} resolver;

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

/* The number of words in a relative path of plain words, or 0 if it is anything else: no word starts with a dot,
 * so such a path cannot leave the folder that it is joined to. */
static int count_words(const char *path, const char *characters) {
    for (int n = 1;; n++) {
        size_t len = strspn(path, characters);
        if (!len || len > MAX_WORD_LENGTH || *path == '.') return 0;
        path += len;
        if (!*path) return n;
        if (*path++ != '/') return 0;
    }
}

static bool is_hub_id(const char *model) {
    return count_words(model, WORD_CHARACTERS) == 2 && !strstr(model, "--") && !ends_with(model, ".gguf") &&
           !ends_with(model, ".safetensors");
}

/* The weight files of a snapshot, as the keys of a new object; NULL if its index is unusable. */
static json_t *weight_files(const hub_cache *cache, const hub_hash *commit, errmsg *err) {
    if (!hub_cache_has(cache, commit, INDEX)) return json_pack("{sn}", WEIGHTS);
    char *folder = hub_cache_snapshot(cache, commit);
    json_t *index, *names = json_object(), *value;
    bool ok = files_read_object(folder, INDEX, &index, err);
    const char *tensor;
    json_object_foreach(json_object_get(index, "weight_map"), tensor, value) {
        const char *name = json_is_string(value) ? json_string_value(value) : "";
        if (count_words(name, WORD_CHARACTERS) == 1 && ends_with(name, ".safetensors"))
            json_object_set_new(names, name, json_null());
        else
            ok = err_set(err, INDEX ": \"%s\" is not the plain name of a .safetensors file", name);
    }
    if (ok && !json_object_size(names)) ok = err_set(err, INDEX " names no files");
    json_decref(index);
    free(folder);
    if (ok) return names;
    json_decref(names);
    return NULL;
}

static bool is_complete(const hub_cache *cache, const hub_hash *commit, hub_files which, errmsg *why_not) {
    if (!*commit->hex) return err_set(why_not, "it is not in the cache (%s)", cache->folder);
    const char *missing = NULL, *name;
    for (size_t i = 0; i < COUNT_OF(required_files); i++)
        if (!hub_cache_has(cache, commit, required_files[i])) missing = required_files[i];
    json_t *weights = which == HUB_ALL_FILES ? weight_files(cache, commit, why_not) : json_object(), *unused;
    if (!weights) return false;
    json_object_foreach(weights, name, unused)
        if (!hub_cache_has(cache, commit, name)) missing = name;
    if (missing) err_set(why_not, "the cached copy lacks %s", missing);
    json_decref(weights);
    return !missing;
}

/* Queues a file, unless the cache has it, or it is optional and the hub does not. */
static bool want(resolver *r, const char *name, bool required, errmsg *err) {
    if (hub_cache_has(&r->cache, &r->commit, name)) return true;
    if (!required && hub_cache_is_absent(&r->cache, &r->commit, name)) return true;
    hub_file file = {.name = name};
    hub_status status = hub_remote_describe(r->remote, r->commit.hex, &file, err);
    if (status == HUB_ABSENT) hub_cache_set_absent(&r->cache, &r->commit, name);
    if (status == HUB_ABSENT || status == HUB_NOT_FOUND)
        return !required || err_set(err,
                                    "the model has no %s; it needs " CONFIG ", tokenizer.json and safetensors "
                                    "weights",
                                    name);
    if (status != HUB_OK) return false;
    file.commit = r->commit;
    vec_push(&r->wanted, file);
    return true;
}

static bool download_wanted(resolver *r, errmsg *err) {
    size_t n = r->wanted.n;
    r->wanted.n = 0;
    return hub_download(r->remote, &r->cache, r->wanted.at, n, err);
}

static bool fetch_texts(resolver *r, errmsg *err) {
    for (size_t i = 0; i < COUNT_OF(optional_files); i++)
        if (!want(r, optional_files[i], false, err)) return false;
    for (size_t i = 0; i < COUNT_OF(required_files); i++)
        if (!want(r, required_files[i], true, err)) return false;
    return (r->which == HUB_NO_WEIGHTS || want(r, INDEX, false, err)) && download_wanted(r, err);
}

static bool fetch_weights(resolver *r, errmsg *err) {
    json_t *names = weight_files(&r->cache, &r->commit, err), *unused;
    bool ok = names != NULL;
    const char *name;
    json_object_foreach(names, name, unused) ok = ok && want(r, name, true, err);
    ok = ok && download_wanted(r, err);
    json_decref(names);
    return ok;
}

/* Every later request names the commit, so a branch that moves meanwhile cannot mix two versions. */
static bool find_commit(resolver *r, errmsg *err) {
    hub_file config = {.name = CONFIG};
    hub_status status = hub_remote_describe(r->remote, r->revision, &config, err);
    if (status == HUB_ABSENT) err_prefix(err, CONFIG);
    r->commit = config.commit;
    return status == HUB_OK;
}

/* A ref moves only to a snapshot that is at least as usable offline as the one that it leaves. */
static bool move_ref(const resolver *r, const hub_hash *cached, errmsg *err) {
    if (!strcmp(cached->hex, r->commit.hex) || !strcmp(r->revision, r->commit.hex)) return true;
    if (is_complete(&r->cache, cached, HUB_ALL_FILES, err) && !is_complete(&r->cache, &r->commit, HUB_ALL_FILES, err))
        return true;
    return hub_cache_write_ref(&r->cache, r->revision, &r->commit, err);
}

static bool is_offline(void) {
    const char *value = hub_env("HF_HUB_OFFLINE") ? hub_env("HF_HUB_OFFLINE") : hub_env("TRANSFORMERS_OFFLINE");
    const char *const yes[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; value && i < COUNT_OF(yes); i++)
        if (!strcasecmp(value, yes[i])) return true;
    return false;
}

/* Leaves r->commit at a complete snapshot. */
static bool settle_snapshot(resolver *r, const char *id, errmsg *err) {
    hub_hash cached = {0};
    bool pinned = hub_hash_parse(&cached, r->revision, strlen(r->revision));
    if (!pinned) hub_cache_read_ref(&r->cache, r->revision, &cached);
    bool have_copy = is_complete(&r->cache, &cached, r->which, err);
    r->commit = cached;
    if (is_offline()) return have_copy || err_prefix(err, "HF_HUB_OFFLINE is set");

    if ((r->remote = hub_remote_new(id, have_copy, err)) && ((pinned && have_copy) || find_commit(r, err)) &&
        fetch_texts(r, err) && (r->which == HUB_NO_WEIGHTS || fetch_weights(r, err)) && move_ref(r, &cached, err))
        return true;
    if (have_copy) log_warn("%s: using the cached copy, commit %.12s: %s", id, cached.hex, err->text);
    r->commit = cached;
    return have_copy;
}

static bool check_names(const char *model, const char *revision, int path_error, errmsg *err) {
    if (!is_hub_id(model))
        return err_set(err, "%s; a model is a folder, or a hub id of the form OWNER/NAME", strerror(path_error));
    if (!count_words(revision, WORD_CHARACTERS "+=,@"))
        return err_set(err, "the revision is not the name of a branch, tag or commit");
    return true;
}

char *hub_resolve(const char *model, const char *revision, hub_files which, errmsg *err) {
    if (!access(model, F_OK)) return mem_strdup(model);
    resolver r = {.revision = revision ? revision : "main", .which = which};
    char *folder = NULL;
    if (check_names(model, r.revision, errno, err)) {
        r.cache = hub_cache_for(model);
        if (settle_snapshot(&r, model, err)) folder = hub_cache_snapshot(&r.cache, &r.commit);
    }
    if (!folder) err_prefix(err, "%s%s%s", model, revision ? " at " : "", revision ? revision : "");
    hub_remote_free(r.remote);
    hub_cache_free(&r.cache);
    free(r.wanted.at);
    return folder;
}
