#include "router/api/origins.h"

#include <arpa/inet.h>
#include <jansson.h>
#include <string.h>
#include <strings.h>

/* Browsers send SCHEME://HOST[:PORT] and nothing more, so anything else would silently match no page. */
static bool add_origin(origin_list *origins, const char *text, size_t n, errmsg *err) {
    while (n && strchr(" /", text[n - 1])) n--;
    char *origin = mem_copy(text, n);
    vec_push(origins, origin);
    const char *authority = strstr(origin, "://");
    return !strcmp(origin, "*") || (authority && authority > origin && !strpbrk(authority + 3, "/*?# ")) ||
           err_set(err, "--allowed-origins takes * or origins such as https://app.example.com, not '%s'", origin);
}

static bool add_array(origin_list *origins, const char *text, errmsg *err) {
    json_t *array = json_loads(text, 0, NULL);
    bool ok = array || err_set(err, "--allowed-origins is not a JSON array: %s", text);
    for (size_t i = 0; ok && i < json_array_size(array); i++) {
        const json_t *item = json_array_get(array, i);
        ok = add_origin(origins, json_is_string(item) ? json_string_value(item) : "", json_string_length(item), err);
    }
    json_decref(array);
    return ok;
}

static bool add_list(origin_list *origins, const char *text, errmsg *err) {
    for (size_t n; *(text += strspn(text, ", ")); text += n)
        if (!add_origin(origins, text, n = strcspn(text, ","), err)) return false;
    return true;
}

bool origins_parse(const option_list *values, origin_list *origins, errmsg *err) {
    for (int i = 0; i < values->n; i++)
        if (!(*values->at[i] == '[' ? add_array : add_list)(origins, values->at[i], err)) return false;
    return true;
}

void origins_free(origin_list *origins) {
    for (size_t i = 0; i < origins->n; i++) free(origins->at[i]);
    free(origins->at);
}

bool origins_include(const origin_list *origins, const char *origin) {
    for (size_t i = 0; origin && i < origins->n; i++)
        if (!strcmp(origins->at[i], "*") || !strcasecmp(origins->at[i], origin)) return true;
    return false;
}

bool origins_is_loopback(const char *host) {
    struct in_addr v4;
    struct in6_addr v6;
    if (inet_pton(AF_INET, host, &v4) == 1) return ntohl(v4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    if (inet_pton(AF_INET6, host, &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
    return !strcasecmp(host, "localhost");
}

bool origins_host_is_local(const http_request *request) {
    const char *authority = http_request_header(request, "host");
    if (!authority) return true;
    bool bracketed = *authority == '[';
    char *host = mem_copy(authority + bracketed, strcspn(authority + bracketed, bracketed ? "]" : ":"));
    bool is_local = origins_is_loopback(host) || !strcmp(host, "0.0.0.0") || !strcmp(host, "::");
    free(host);
    return is_local;
}

/* A page's POST always has an Origin, whatever its content type. Its images, scripts and frames have none, and only
 * Sec-Fetch-Site gives those away. */
bool origins_is_foreign(const http_request *request) {
    const char *origin = http_request_header(request, "origin"), *host = http_request_header(request, "host");
    if (!origin) {
        const char *site = http_request_header(request, "sec-fetch-site");
        return site && strcmp(site, "none") != 0 && strcmp(site, "same-origin") != 0;
    }
    const char *authority = strstr(origin, "://");
    return !(authority && host && !strcasecmp(authority + 3, host) && origins_host_is_local(request));
}

void origins_share_answer(http_request *request) {
    http_add_header(request, "access-control-allow-origin", http_request_header(request, "origin"));
    http_add_header(request, "access-control-expose-headers", "*");
    http_add_header(request, "vary", "origin");
}

/* The headers are echoed because a * would not cover Authorization. */
void origins_answer_preflight(http_request *request) {
    static const http_header headers[] = {{"access-control-allow-methods", "GET, POST"},
                                          {"access-control-allow-private-network", "true"},
                                          {"access-control-max-age", "600"},
                                          {0}};
    const char *asked = http_request_header(request, "access-control-request-headers");
    if (asked) http_add_header(request, "access-control-allow-headers", asked);
    origins_share_answer(request);
    http_respond(request, 204, NULL, headers, NULL, 0);
}
