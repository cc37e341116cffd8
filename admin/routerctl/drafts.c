#include "admin/routerctl/drafts.h"

#include <string.h>

static bool starts_with(const char *line, const char *prefix) { return !strncmp(line, prefix, strlen(prefix)); }

/* A quote inside a label's value is escaped, so only the label itself can read position=". */
static void add_sample(const char *line, draft_counts *counts, double *n_rounds) {
    const char *value = strrchr(line, ' '), *label = strstr(line, "position=\"");
    long position = label ? strtol(label + strlen("position=\""), NULL, 10) : -1;
    double n = value ? strtod(value, NULL) : 0;
    if (!(n > 0 && n < 0x1p53)) return;
    if (starts_with(line, "vllm:spec_decode_num_drafts_total")) *n_rounds += n;
    if (position < 0 || position >= DRAFT_POSITIONS) return;
    if (starts_with(line, "ballast:draft_tokens_per_pos_total")) counts->drafted[position] += n;
    if (starts_with(line, "vllm:spec_decode_num_accepted_tokens_per_pos_total")) counts->accepted[position] += n;
}

draft_counts drafts_read(const client *c) {
    draft_counts counts = {0};
    double n_rounds = 0;
    buf page = {0};
    errmsg ignored;
    char *rest = client_get_text(c, "/metrics", &page, &ignored) ? NULL : page.data;
    for (const char *line; (line = strsep(&rest, "\n"));) add_sample(line, &counts, &n_rounds);
    buf_free(&page);
    /* vLLM drafts every position in every round, and does not count them apart. */
    if (!counts.drafted[0])
        for (int i = 0; i < DRAFT_POSITIONS && (!i || counts.accepted[i]); i++) counts.drafted[i] = n_rounds;
    return counts;
}

void drafts_accumulate(draft_counts *sum, const draft_counts *more, int sign) {
    for (int i = 0; i < DRAFT_POSITIONS; i++) {
        sum->drafted[i] += sign * more->drafted[i];
        sum->accepted[i] += sign * more->accepted[i];
    }
}

json_t *drafts_describe(const draft_counts *counts) {
    if (counts->drafted[0] <= 0) return json_null();
    json_t *drafted = json_array(), *accepted = json_array();
    for (int i = 0; i < DRAFT_POSITIONS && counts->drafted[i] > 0; i++) {
        json_array_append_new(drafted, json_integer((json_int_t)counts->drafted[i]));
        json_array_append_new(accepted, json_integer((json_int_t)counts->accepted[i]));
    }
    return json_pack("{s:o,s:o}", "drafted", drafted, "accepted", accepted);
}

void drafts_add_rows(table *t, const char *title, const json_t *counts) {
    const json_t *drafted = json_object_get(counts, "drafted"), *accepted = json_object_get(counts, "accepted");
    double all_drafted = 0, all_accepted = 0;
    buf shares = {0};
    for (size_t i = 0; i < json_array_size(drafted); i++) {
        double n_drafted = json_number_value(json_array_get(drafted, i));
        double n_accepted = json_number_value(json_array_get(accepted, i));
        buf_printf(&shares, " %.0f", n_drafted > 0 ? 100 * n_accepted / n_drafted : 0);
        all_drafted += n_drafted;
        all_accepted += n_accepted;
    }
    if (all_drafted > 0) {
        table_add(t, "%s", title);
        table_add(t, "%.0f verified, %.0f accepted (%.0f%%)", all_drafted, all_accepted,
                  100 * all_accepted / all_drafted);
        table_add(t, "  by position");
        table_add(t, "%% accepted:%s", shares.data);
    }
    buf_free(&shares);
}
