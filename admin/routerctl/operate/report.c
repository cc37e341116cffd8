#include "admin/routerctl/operate/report.h"

#include "common/util.h"

#include <string.h>

static const json_t *follow(const json_t *object, const char *path) {
    for (const char *dot; (dot = strchr(path, '.')); path = dot + 1)
        object = json_object_getn(object, path, (size_t)(dot - path));
    return json_object_get(object, path);
}

const char *report_text(const json_t *object, const char *path) {
    const char *text = json_string_value(follow(object, path));
    return text ? text : "-";
}

double report_number(const json_t *object, const char *path) { return json_number_value(follow(object, path)); }

static double percent(double part, double whole) { return whole > 0 ? 100 * part / whole : 0; }

double report_percent(const json_t *object, const char *part, const char *whole) {
    return percent(report_number(object, part), report_number(object, whole));
}

terminal_word report_size(double n_bytes) {
    terminal_word word;
    if (n_bytes < 10 * GIB)
        snprintf(word.text, sizeof word.text, "%.0f MiB", n_bytes / MIB);
    else
        snprintf(word.text, sizeof word.text, "%.1f GiB", n_bytes / GIB);
    return word;
}

static void add_cell(table *t, const report_column *column, const json_t *row) {
    double number = report_number(row, column->path);
    double operand = column->operand ? report_number(row, column->operand) : 1;
    switch (column->kind) {
    case COLUMN_TEXT: table_add(t, "%s", report_text(row, column->path)); break;
    case COLUMN_COUNT: table_add(t, "%.0f", number); break;
    case COLUMN_DURATION: table_add(t, "%s", terminal_duration(number).text); break;
    case COLUMN_PERCENT: table_add(t, "%.0f%%", percent(number, operand)); break;
    case COLUMN_SIZE: table_add(t, "%s", report_size(number * operand).text); break;
    case COLUMN_RATE: table_add(t, "%s", operand > 0 ? report_size(number / operand).text : "-"); break;
    }
}

table report_table(const report_column *columns, const json_t *rows) {
    table t = {0};
    for (size_t i = 0; columns[i].title; i++) {
        CHECK(i < TABLE_MAX_COLUMNS);
        t.align[i] = columns[i].kind == COLUMN_TEXT ? 'l' : 'r';
        t.spare[i] = columns[i].spare;
        table_add(&t, "%s", columns[i].title);
    }
    for (size_t i = 0; i < json_array_size(rows); i++)
        for (const report_column *c = columns; c->title; c++) add_cell(&t, c, json_array_get(rows, i));
    return t;
}

void report_print_table(const report_column *columns, const json_t *rows, const char *if_empty) {
    if (!json_array_size(rows)) {
        puts(if_empty);
        return;
    }
    table t = report_table(columns, rows);
    table_print(&t);
}

outcome report_show(const invocation *in, const char *path, json_type type, void (*print)(const json_t *report),
                    errmsg *err) {
    json_t *report;
    outcome result = client_get(in->client, path, type, &report, err);
    if (!result) (in->json ? terminal_print_json : print)(report);
    json_decref(report);
    return result;
}

outcome report_post(const invocation *in, const char *path, const char *field, const char *value, json_t *more,
                    json_t **reply, errmsg *err) {
    *reply = NULL;
    json_t *body = json_pack("{s:s*}", field, value);
    if (!body || (value && !json_object_size(body))) {
        json_decref(body);
        return fail(err, OUTCOME_USAGE, "'%s' is not valid UTF-8", value);
    }
    if (more) json_object_update(body, more);
    outcome result = client_post(in->client, path, body, reply, err);
    json_decref(body);
    return result;
}
