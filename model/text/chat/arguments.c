/* Clients send a tool call's arguments back as the text they got, which a token limit may have cut anywhere. */
#include "model/text/chat/request.h"

static json_t *parse_object(const char *text, size_t len) {
    json_t *value = json_loadb(text, len, JSON_ALLOW_NUL, NULL);
    if (json_is_object(value)) return value;
    json_decref(value);
    return NULL;
}

/* Closes whatever is open at the end of the text, and parses that. *whole_len receives where the unfinished part
 * begins: the last escape of an open string, or else the last member or item. */
static json_t *parse_closed(const char *text, size_t len, size_t *whole_len) {
    buf closed = {0}, closers = {0};
    bool in_string = false;
    *whole_len = 0;
    for (size_t i = 0, member = 0; i < len; i++) {
        char c = text[i];
        if (in_string && c == '\\') {
            *whole_len = i++;
        } else if (c == '"') {
            in_string = !in_string;
            *whole_len = member;
        } else if (!in_string && (c == '{' || c == '[')) {
            buf_putc(&closers, c == '{' ? '}' : ']');
            *whole_len = member = i + 1;
        } else if (!in_string && c == ',') {
            *whole_len = member = i;
        } else if (!in_string && (c == '}' || c == ']') && closers.len) {
            closers.len--;
        }
    }
    buf_add(&closed, text, len);
    if (in_string) buf_putc(&closed, '"');
    while (closers.len) buf_putc(&closed, closers.data[--closers.len]);
    json_t *object = parse_object(closed.data, closed.len);
    buf_free(&closed);
    buf_free(&closers);
    return object;
}

json_t *chat_parse_arguments(const char *text, size_t len) {
    jinja_range kept = jinja_trim(text, len);
    if (kept.start == kept.end) return json_object();
    json_t *object = parse_object(text, len);
    /* A cut costs at most half an escape, the surrogate before it and the key they are in. */
    for (size_t n_cuts = 0, end = len; !object && n_cuts <= 3; n_cuts++) object = parse_closed(text, end, &end);
    return object ? object : json_pack("{ss%}", "arguments", text, len);
}
