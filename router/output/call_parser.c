#include "router/output/call_parser.h"

#include "common/util.h"
#include "router/api/json_out.h"
#include "router/output/markup.h"

#include <string.h>

/* A value that may be a string is taken for a number, a boolean or null only up to this length. */
enum { MAX_SCALAR_BYTES = 64 };

#define STRINGS JSON_TYPES_OF(JSON_STRING)
#define PATTERNS(...) ((const char *const[]){__VA_ARGS__, NULL})

void call_parser_free(call_parser *p) {
    buf_free(&p->input);
    buf_free(&p->output);
    buf_free(&p->held);
}

void call_parser_feed(call_parser *p, const char *utf8, size_t len) {
    if (p->n_taken) buf_drop(&p->input, p->n_taken);
    p->n_taken = 0;
    buf_add(&p->input, utf8, len);
}

void call_parser_end(call_parser *p, call_input how) { p->input_state = how; }

bool call_parser_is_inside(const call_parser *p) {
    return p->state != CALL_IN_TEXT && p->state != CALL_CLOSING && p->state != CALL_CLOSED;
}

/* Where a cut falls in a call, the start of a closing tag stays undecided, and is no part of a value. */
static markup_text rest_of(const call_parser *p) {
    bool is_whole = p->input_state == CALL_INPUT_STOPPED || (p->input_state && p->state == CALL_IN_TEXT);
    return (markup_text){p->input.data + p->n_taken, p->input.len - p->n_taken, is_whole};
}

/* Passes over all that comes before the first of the patterns, and over that too. */
static markup_match skip_to(call_parser *p, const char *const *patterns) {
    markup_match m = markup_find(rest_of(p), patterns);
    p->n_taken += m.which >= 0 ? m.end : m.start;
    return m;
}

static void close_call(call_parser *p, const char *ending) {
    buf_puts(&p->output, ending);
    p->state = CALL_CLOSING;
}

/* The XML form. */

static void take_parameter_tag(call_parser *p) {
    markup_match m = skip_to(p, PATTERNS("<parameter=*>\n", "</function>", "|</tool_call>"));
    if (m.which > 0) close_call(p, p->has_parameters ? "}" : "{}");
    if (m.which) return;
    buf_puts(&p->output, p->has_parameters ? ", \"" : "{\"");
    json_out_escaped(&p->output, m.name, m.name_len);
    json_out_literal(&p->output, "\": ");
    p->has_parameters = true;
    p->types = tool_parameter_types(p->tool, m.name, m.name_len);
    p->state = CALL_IN_HELD_VALUE;
    p->held.len = 0;
}

/* Once true of a value's start, it is true of the value. */
static bool must_be_string(const call_parser *p) {
    if (p->types == STRINGS) return true;
    if (!(p->types & STRINGS) || p->held.len <= MAX_SCALAR_BYTES) return false;
    char c = p->held.data[0];
    return !(c == '{' && p->types & JSON_TYPES_OF(JSON_OBJECT)) && !(c == '[' && p->types & JSON_TYPES_OF(JSON_ARRAY));
}

static void open_string(call_parser *p) {
    buf_putc(&p->output, '"');
    json_out_escaped(&p->output, p->held.data, p->held.len);
    p->state = CALL_IN_STRING;
}

/* Qwen3.5's template shows scalars as Python prints them, so the model writes them that way too. */
static void respell(const char **text, size_t *len) {
    static const char *const spellings[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < COUNT_OF(spellings); i++)
        if (*len == strlen(spellings[i][0]) && !memcmp(*text, spellings[i][0], *len)) *text = spellings[i][1];
}

/* 0 if the text is not JSON. */
static json_types type_of_text(const char *text, size_t len) {
    json_t *value = json_loadb(text, len, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL);
    json_types type = value && !memchr(text, 0, len) ? JSON_TYPES_OF(json_typeof(value)) : 0;
    json_decref(value);
    bool is_integer = type == JSON_TYPES_OF(JSON_REAL) && strspn(text, "-0123456789") == len;
    return is_integer ? JSON_TYPES_OF(JSON_INTEGER) : type;
}

/* Writes the held value as the JSON that it spells. False if it spells none, or if it is better taken for a string. */
static bool write_typed(call_parser *p) {
    const char *text = p->held.data;
    size_t len = p->held.len;
    while (len && markup_is_space(*text)) text++, len--;
    while (len && markup_is_space(text[len - 1])) len--;
    if (!len) return false;
    respell(&text, &len);
    json_types type = type_of_text(text, len);
    if (p->types & STRINGS) type &= len == p->held.len ? p->types & ~STRINGS : 0;
    if (type) buf_add(&p->output, text, len);
    return type;
}

/* A value may itself hold a closing tag, as a file about these calls does. What follows the tag tells. */
static void take_value(call_parser *p) {
    const char *text = rest_of(p).text;
    markup_match m =
        skip_to(p, PATTERNS("\n</parameter>| <parameter=", "\n</parameter>| </function>",
                            "\n</parameter>| </tool_call>", "\n</parameter>| $", "|\n</function> </tool_call> $"));
    if (p->state == CALL_IN_STRING) {
        json_out_escaped(&p->output, text, m.start);
    } else {
        buf_add(&p->held, text, m.start);
        if (must_be_string(p) || (m.which >= 0 && !write_typed(p))) open_string(p);
    }
    if (m.which < 0) return;
    if (p->state == CALL_IN_STRING) buf_putc(&p->output, '"');
    p->state = CALL_BETWEEN_PARAMETERS;
}

/* The JSON form. */

static void find_object(call_parser *p) {
    markup_match m = skip_to(p, PATTERNS("|{", "\"arguments\" : |\"", "|</tool_call>"));
    p->held.len = 0;
    p->in_string = p->in_escape = false;
    if (m.which == 0) p->state = CALL_IN_OBJECT;
    if (m.which == 1) p->state = CALL_IN_QUOTED_OBJECT;
    if (m.which == 2) close_call(p, "{}");
}

/* Models put raw line breaks and tabs in strings, which JSON forbids. */
static void take_string_byte(call_parser *p, char c) {
    if ((uint8_t)c < ' ' && !p->in_escape)
        json_out_escaped(&p->output, &c, 1);
    else
        buf_putc(&p->output, c);
    p->in_string = c != '"' || p->in_escape;
    p->in_escape = c == '\\' && !p->in_escape;
}

/* A tag where the object is still open means that the model has left out its last brackets. */
static void take_object(call_parser *p) {
    while (p->n_taken < p->input.len && p->state == CALL_IN_OBJECT) {
        char c = p->input.data[p->n_taken];
        if (!p->in_string && c == '<') {
            while (p->held.len) buf_putc(&p->output, p->held.data[--p->held.len]);
        } else if (p->n_taken++, p->in_string) {
            take_string_byte(p, c);
        } else {
            buf_putc(&p->output, c);
            p->in_string = c == '"';
            if (c == '{' || c == '[') buf_putc(&p->held, c == '{' ? '}' : ']');
            if (c == '}' || c == ']') p->held.len--;
        }
        if (!p->held.len) p->state = CALL_CLOSING;
    }
}

/* The arguments are a string that holds the JSON, as in OpenAI's own format. */
static void take_quoted_object(call_parser *p) {
    const char *text = rest_of(p).text;
    markup_match m = skip_to(p, PATTERNS("|</tool_call>"));
    buf_add(&p->held, text, m.start);
    if (m.which < 0) return;
    json_t *string = json_loadb(p->held.data, p->held.len, JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, NULL);
    close_call(p, json_string_length(string) ? json_string_value(string) : "{}");
    json_decref(string);
}

/* Both forms. */

/* A call that began inside the reasoning may be followed by the reasoning's closing tag. */
static void skip_after_call(call_parser *p) {
    if (markup_is_space(p->input.data[p->n_taken])) {
        p->n_taken++;
        return;
    }
    markup_match m = markup_at(rest_of(p), 0, PATTERNS("</think>"));
    if (m.which == MARKUP_NONE) p->state = CALL_IN_TEXT;
    if (m.which == 0) p->n_taken += m.end;
}

static void take_markup(call_parser *p) {
    switch (p->state) {
    case CALL_BETWEEN_PARAMETERS: take_parameter_tag(p); break;
    case CALL_IN_STRING:
    case CALL_IN_HELD_VALUE: take_value(p); break;
    case CALL_BEFORE_OBJECT: find_object(p); break;
    case CALL_IN_OBJECT: take_object(p); break;
    case CALL_IN_QUOTED_OBJECT: take_quoted_object(p); break;
    case CALL_CLOSING:
        if (skip_to(p, PATTERNS("</tool_call>", "|<tool_call>")).which >= 0) p->state = CALL_CLOSED;
        break;
    case CALL_CLOSED: skip_after_call(p); break;
    case CALL_IN_TEXT: break;
    }
}

static bool take_text(call_parser *p, call_filter filter, call_event *event) {
    bool is_xml = p->format == CHAT_CALLS_XML;
    markup_text in = rest_of(p);
    markup_match m =
        markup_find(in, PATTERNS(is_xml ? " <tool_call> <function=*>" : " <tool_call> { \"name\" : \"*\""));
    bool is_call = m.which == 0 && !m.start;
    if (is_call) p->tool = tool_set_find(p->tools, m.name, m.name_len);
    if (is_call && (filter == CALLS_ALL || (filter == CALLS_DECLARED && p->tool))) {
        *event = (call_event){CALL_EVENT_NAME, m.name, m.name_len};
        p->state = is_xml ? CALL_BETWEEN_PARAMETERS : CALL_BEFORE_OBJECT;
        p->has_parameters = false;
    } else {
        *event = (call_event){CALL_EVENT_TEXT, in.text, is_call ? m.end : m.start};
    }
    p->n_taken += is_call ? m.end : m.start;
    return event->len > 0;
}

bool call_parser_next(call_parser *p, call_filter filter, call_event *event) {
    p->output.len = 0;
    while (p->n_taken < p->input.len && !p->output.len) {
        if (p->state == CALL_IN_TEXT) return take_text(p, filter, event);
        call_parser before = *p;
        take_markup(p);
        if (p->n_taken == before.n_taken && p->state == before.state) break;
    }
    if (p->input_state == CALL_INPUT_STOPPED && p->n_taken == p->input.len) {
        if (p->state == CALL_BETWEEN_PARAMETERS) close_call(p, p->has_parameters ? "}" : "{}");
        if (p->state == CALL_BEFORE_OBJECT) close_call(p, "{}");
    }
    *event = (call_event){CALL_EVENT_ARGUMENTS, p->output.data, p->output.len};
    return event->len > 0;
}
