#include "admin/routerctl/terminal.h"

#include "common/util.h"

#include <stdarg.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

static char *escaped(const char *text, size_t n, bool is_prose) {
    buf out = {0};
    buf_puts(&out, "");
    for (size_t at = 0; at < n;) {
        int32_t code;
        ssize_t size = utf8proc_iterate((const uint8_t *)text + at, (ssize_t)(n - at), &code);
        bool is_layout = is_prose && (code == '\n' || code == '\t');
        if (size < 1)
            buf_puts(&out, "\uFFFD");
        else if (is_layout || utf8proc_category(code) != UTF8PROC_CATEGORY_CC)
            buf_add(&out, text + at, (size_t)size);
        else if (!is_prose || code != '\r')
            buf_printf(&out, "\\x%02x", code);
        at += (size_t)MAX(size, 1);
    }
    return out.data;
}

char *terminal_escape(const char *text) { return escaped(text, strlen(text), false); }

static bool takes_escapes(FILE *out) {
    const char *kind = getenv("TERM");
    return isatty(fileno(out)) && !(kind && !strcmp(kind, "dumb"));
}

void terminal_print_prose(FILE *out, const char *text, size_t n, bool dim) {
    char *safe = escaped(text, n, true);
    fprintf(out, dim && takes_escapes(out) && !getenv("NO_COLOR") ? "\033[2m%s\033[0m" : "%s", safe);
    fflush(out);
    free(safe);
}

void terminal_print_error(const char *text) {
    char *safe = terminal_escape(text);
    fprintf(stderr, "routerctl: %s\n", safe);
    free(safe);
}

void terminal_print_json(const json_t *value) {
    json_dumpf(value, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(12));
    putchar('\n');
    fflush(stdout);
}

void terminal_progress(const char *text) {
    if (takes_escapes(stderr)) fprintf(stderr, "\r%s\033[K", text);
}

void table_add(table *t, const char *format, ...) {
    char text[512];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    vec_push(&t->cells, terminal_escape(text));
}

void table_add_titles(table *t, const char *titles) {
    while (*titles) {
        int n = (int)strcspn(titles, "|");
        table_add(t, "%.*s", n, titles);
        titles += n + (titles[n] == '|');
    }
}

static int width_of(const char *cell) {
    int width = 0;
    for (int32_t code; *cell; width += utf8proc_charwidth(code))
        cell += utf8proc_iterate((const uint8_t *)cell, -1, &code);
    return width;
}

void table_print(table *t) {
    size_t n_columns = strlen(t->align);
    int *widths = mem_zalloc(n_columns, sizeof *widths);
    for (size_t i = 0; i < t->cells.n; i++)
        widths[i % n_columns] = MAX(widths[i % n_columns], width_of(t->cells.at[i]));
    for (size_t i = 0; i < t->cells.n; i++) {
        size_t column = i % n_columns;
        int padding = widths[column] - width_of(t->cells.at[i]), before = t->align[column] == 'r' ? padding : 0;
        printf("%*s%s", before, "", t->cells.at[i]);
        if (column + 1 < n_columns)
            printf("%*s", padding - before + 2, "");
        else
            putchar('\n');
    }
    free(widths);
    table_free(t);
}

void table_free(table *t) {
    for (size_t i = 0; i < t->cells.n; i++) free(t->cells.at[i]);
    free(t->cells.at);
}
