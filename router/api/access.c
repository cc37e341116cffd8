#include "router/api/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <string.h>
#include <strings.h>

/* Digests are compared, so that the time taken shows neither the key's bytes nor its length. */
static bool is_key(const char *given, const char *key) {
    uint8_t a[SHA256_DIGEST_LENGTH], b[SHA256_DIGEST_LENGTH];
    SHA256((const uint8_t *)given, strlen(given), a);
    SHA256((const uint8_t *)key, strlen(key), b);
    return CRYPTO_memcmp(a, b, sizeof a) == 0;
}

static bool bears_key(const http_request *request, const char *key) {
    static const char scheme[] = "Bearer ";
    const char *authorization = http_request_header(request, "authorization");
    const char *plain = http_request_header(request, "x-api-key");
    if (authorization && !strncasecmp(authorization, scheme, sizeof scheme - 1)) {
        const char *token = authorization + sizeof scheme - 1;
        if (is_key(token + strspn(token, " "), key)) return true;
    }
    return plain && is_key(plain, key);
}

bool access_is_loopback(const char *host) {
    struct in_addr v4;
    struct in6_addr v6;
    if (inet_pton(AF_INET, host, &v4) == 1) return ntohl(v4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    if (inet_pton(AF_INET6, host, &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
    return !strcasecmp(host, "localhost");
}

/* Whether a Host header names this machine in a way that no one's DNS can imitate. Browsers always send one. */
static bool names_this_machine(const char *authority) {
    if (!authority) return true;
    bool bracketed = *authority == '[';
    char *host = mem_copy(authority + bracketed, strcspn(authority + bracketed, bracketed ? "]" : ":"));
    bool is_local = access_is_loopback(host) || !strcmp(host, "0.0.0.0") || !strcmp(host, "::");
    free(host);
    return is_local;
}

static bool is_own_origin(const char *origin, const char *authority) {
    static const char scheme[] = "http://";
    return authority && !strncmp(origin, scheme, sizeof scheme - 1) &&
           !strcasecmp(origin + sizeof scheme - 1, authority);
}

/* With no key, all that keeps a web page from driving the server is what the browser says of it: the page's Origin,
 * or the Host under which the page's own name was pointed at this machine. */
static bool check_keyless(const router_config *config, access_level level, const http_request *request, api_error *e) {
    const char *host = http_request_header(request, "host"), *origin = http_request_header(request, "origin");
    bool is_local_host = names_this_machine(host);
    if (origin && !(is_local_host && is_own_origin(origin, host)))
        return api_error_set(e, 403, "foreign_origin", "Requests from web pages are refused unless --api-key is set.");
    if (!is_local_host && access_is_loopback(config->host))
        return api_error_set(e, 403, "foreign_host",
                             "The Host must be localhost or its address unless --api-key is set.");
    if (level == ACCESS_ADMIN && !(request->from_loopback && is_local_host))
        return api_error_set(e, 403, "loopback_only", "This route answers only on loopback unless --api-key is set.");
    return true;
}

bool access_check(const router_config *config, access_level level, const http_request *request, api_error *e) {
    if (!config->api_key) return check_keyless(config, level, request, e);
    return level == ACCESS_OPEN || bears_key(request, config->api_key) ||
           api_error_set(e, 401, "invalid_api_key",
                         "The API key is missing or wrong. Send 'Authorization: Bearer KEY'.");
}
