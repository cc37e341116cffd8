#include "admin/routerctl/client.h"

#include "common/util.h"

#include <ctype.h>
#include <string.h>

enum { CONNECT_TIMEOUT_S = 10, GET_TIMEOUT_S = 30 };

struct client {
    char *url, *shown_url; /* Neither ends with a slash. */
    struct curl_slist *headers;
    bool has_key, is_local, is_tls, http2;
};

static char *url_part(CURLU *url, CURLUPart part) {
    char *text = NULL;
    curl_url_get(url, part, &text, 0);
    char *copy = mem_strdup(text ? text : "");
    curl_free(text);
    return copy;
}

/* OpenAI clients are given a URL that ends with /v1, so people paste that one. */
static char *base_of(CURLU *url) {
    char *text = url_part(url, CURLUPART_URL);
    size_t n = strlen(text);
    while (n && text[n - 1] == '/') text[--n] = '\0';
    if (n > 4 && !strcmp(text + n - 3, "/v1") && text[n - 4] != '/') text[n - 3] = '\0';
    return text;
}

static bool set_url(client *c, const char *text, errmsg *err) {
    CURLU *url = curl_url();
    CURLUcode code = curl_url_set(url, CURLUPART_URL, text, CURLU_GUESS_SCHEME);
    char *host = url_part(url, CURLUPART_HOST), *scheme = url_part(url, CURLUPART_SCHEME);
    c->is_local = !strcmp(host, "localhost") || !strcmp(host, "127.0.0.1") || !strcmp(host, "[::1]");
    c->is_tls = !strcmp(scheme, "https");
    bool ok = !code && (c->is_tls || !strcmp(scheme, "http"));
    c->url = base_of(url);
    curl_url_set(url, CURLUPART_PASSWORD, NULL, 0);
    c->shown_url = base_of(url);
    free(host);
    free(scheme);
    curl_url_cleanup(url);
    return ok || err_set(err, "--url takes an address such as http://127.0.0.1:8000, not '%s'", text);
}

static bool set_key(client *c, const char *key, errmsg *err) {
    if (!key || !*key) return true;
    for (const char *at = key; *at; at++)
        if (iscntrl((unsigned char)*at))
            return err_set(err, "--api-key holds a line ending or another control character");
    char *line = mem_printf("Authorization: Bearer %s", key);
    c->headers = curl_slist_append(c->headers, line);
    free(line);
    return c->has_key = true;
}

client *client_new(const char *url, const char *api_key, errmsg *err) {
    curl_global_init(CURL_GLOBAL_DEFAULT);
    client *c = mem_zalloc(1, sizeof *c);
    c->headers = curl_slist_append(c->headers, "Content-Type: application/json");
    c->headers = curl_slist_append(c->headers, "Expect:"); /* The wait for 100 Continue would count as latency. */
    if (set_url(c, url, err) && set_key(c, api_key, err)) return c;
    client_free(c);
    return NULL;
}

client *client_sibling(const client *c, const char *url, const char *api_key, errmsg *err) {
    client *other = client_new(url, api_key, err);
    if (other) other->http2 = c->http2;
    return other;
}

void client_free(client *c) {
    curl_slist_free_all(c->headers);
    free(c->url);
    free(c->shown_url);
    free(c);
    curl_global_cleanup();
}

const char *client_url(const client *c) { return c->shown_url; }

bool client_is_local(const client *c) { return c->is_local; }

void client_use_http2(client *c) { c->http2 = true; }

CURL *client_transfer(const client *c, const char *path, char *detail) {
    CURL *transfer = curl_easy_init();
    CHECK(transfer);
    char *url = mem_printf("%s%s", c->url, path);
    curl_easy_setopt(transfer, CURLOPT_URL, url);
    free(url);
    curl_easy_setopt(transfer, CURLOPT_HTTPHEADER, c->headers);
    curl_easy_setopt(transfer, CURLOPT_USERAGENT, "routerctl/" BALLAST_VERSION);
    curl_easy_setopt(transfer, CURLOPT_ERRORBUFFER, detail);
    curl_easy_setopt(transfer, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
    if (c->is_local) curl_easy_setopt(transfer, CURLOPT_PROXY, "");
    if (c->http2 && !c->is_tls) {
        /* libcurl 7.88 fails every request but the first on a connection that it opened with prior knowledge. */
        curl_easy_setopt(transfer, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_2_PRIOR_KNOWLEDGE);
        curl_easy_setopt(transfer, CURLOPT_FRESH_CONNECT, 1L);
        curl_easy_setopt(transfer, CURLOPT_FORBID_REUSE, 1L);
    }
    return transfer;
}

const char *client_error_message(const json_t *reply) {
    const json_t *error = json_object_get(reply, "error");
    const json_t *places[] = {json_object_get(error, "message"), error, json_object_get(reply, "message"),
                              json_object_get(reply, "detail")};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (json_is_string(places[i])) return json_string_value(places[i]);
    return NULL;
}

static outcome judge_status(const client *c, CURL *transfer, long status, const buf *body, errmsg *err) {
    json_t *reply = json_loadb(body->data, body->len, 0, NULL);
    const char *message = client_error_message(reply);
    if (!message) message = body->len ? body->data : "no reason given";
    err_set(err, "HTTP %ld: %.*s", status, (int)MIN(strlen(message), 300), message);
    json_decref(reply);
    if (status == 401 || status == 403) {
        const char *without_key =
            status == 401 ? "the server wants a key; give --api-key" : "the server refused access";
        err_prefix(err, "%s", c->has_key ? "the server refused the key" : without_key);
        return OUTCOME_KEY_REFUSED;
    }
    if (status == 503) {
        err_prefix(err, "the server is not ready for requests");
        return OUTCOME_NOT_READY;
    }
    const char *url = NULL;
    curl_easy_getinfo(transfer, CURLINFO_EFFECTIVE_URL, &url);
    const char *path = url && !strncmp(url, c->url, strlen(c->url)) ? url + strlen(c->url) : "";
    err_prefix(err, "%s%s", c->shown_url, path);
    return OUTCOME_FAILED;
}

outcome client_judge(const client *c, CURL *transfer, CURLcode code, const char *detail, const buf *body, errmsg *err) {
    long status = 0;
    curl_off_t connected_us = 0;
    curl_easy_getinfo(transfer, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_getinfo(transfer, CURLINFO_PRETRANSFER_TIME_T, &connected_us);
    if (status > 200) return judge_status(c, transfer, status, body, err);
    if (code == CURLE_OK) return OUTCOME_OK;
    if (code == CURLE_COULDNT_CONNECT)
        return fail(err, OUTCOME_UNREACHABLE, "cannot connect to %s; start the server, or name another with --url",
                    c->shown_url);
    if (code == CURLE_WRITE_ERROR)
        return fail(err, OUTCOME_FAILED, "the server's reply is over %d MiB", MAX_REPLY_BYTES >> 20);
    return fail(err, connected_us ? OUTCOME_FAILED : OUTCOME_UNREACHABLE, "%s: %s", c->shown_url,
                *detail ? detail : curl_easy_strerror(code));
}

static size_t collect(char *data, size_t size UNUSED, size_t n, void *context) {
    buf *body = context;
    buf_add(body, data, n);
    return body->len <= MAX_REPLY_BYTES ? n : 0;
}

outcome client_get_text(const client *c, const char *path, buf *body, errmsg *err) {
    char detail[CURL_ERROR_SIZE] = "";
    CURL *transfer = client_transfer(c, path, detail);
    curl_easy_setopt(transfer, CURLOPT_TIMEOUT, (long)GET_TIMEOUT_S);
    curl_easy_setopt(transfer, CURLOPT_WRITEFUNCTION, collect);
    curl_easy_setopt(transfer, CURLOPT_WRITEDATA, body);
    outcome result = client_judge(c, transfer, curl_easy_perform(transfer), detail, body, err);
    curl_easy_cleanup(transfer);
    return result;
}

outcome client_get(const client *c, const char *path, json_type type, json_t **reply, errmsg *err) {
    buf body = {0};
    outcome result = client_get_text(c, path, &body, err);
    *reply = result ? NULL : json_loadb(body.data, body.len, 0, NULL);
    if (!result && (!*reply || json_typeof(*reply) != type)) {
        json_decref(*reply);
        *reply = NULL;
        result = fail(err, OUTCOME_FAILED, "%s%s did not answer with the expected JSON", c->shown_url, path);
    }
    buf_free(&body);
    return result;
}

outcome client_model(const client *c, const char *wanted, json_t **name, errmsg *err) {
    if (wanted)
        return (*name = json_string(wanted)) ? OUTCOME_OK : fail(err, OUTCOME_USAGE, "--model is not valid UTF-8");
    json_t *models;
    outcome result = client_get(c, "/v1/models", JSON_OBJECT, &models, err);
    json_t *first = json_object_get(json_array_get(json_object_get(models, "data"), 0), "id");
    *name = json_is_string(first) ? json_incref(first) : NULL;
    json_decref(models);
    return result || *name ? result : fail(err, OUTCOME_NOT_READY, "the server is not ready: it lists no model yet");
}
