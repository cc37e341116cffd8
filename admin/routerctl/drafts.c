#include "admin/routerctl/drafts.h"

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
