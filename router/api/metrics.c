#include "router/api/metrics.h"

#include "common/util.h"

const double histogram_bounds[HISTOGRAM_BOUNDS] = {1,   2,   5,   10,  20,  50,  100, 200, 500, 1e3,
                                                   2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6};

void histogram_add(histogram *h, double value) {
    size_t i = 0;
    while (i < HISTOGRAM_BOUNDS && value > histogram_bounds[i]) i++;
    h->counts[i]++;
    h->sum += value;
}

void metrics_count_drafts(metrics *m, const Pb__Output *output) {
    for (size_t i = 0; i < output->drafted; i++) {
        m->n.drafted[i]++;
        m->n.accepted[i] += i + 1 < output->n_tokens;
    }
}

metrics *metrics_at(metrics_book *book, const fleet_model *model) {
    while (book->by_model.n <= model->index) vec_push(&book->by_model, mem_zalloc(1, sizeof(metrics)));
    return book->by_model.at[model->index];
}

metrics *metrics_of(metrics_book *book, const fleet *f, const served_model *model) {
    if (model) return metrics_at(book, fleet_find_model(f, model->card->name));
    const fleet_model *first = fleet_next_model(f, NULL);
    return first && !fleet_next_model(f, first) ? metrics_at(book, first) : &book->of_no_model;
}

metrics_counts metrics_sum(const metrics_book *book) {
    union {
        metrics_counts counts;
        uint64_t at[sizeof(metrics_counts) / sizeof(uint64_t)];
    } sum = {book->of_no_model.n}, part;
    for (size_t i = 0; i < book->by_model.n; i++) {
        part.counts = book->by_model.at[i]->n;
        for (size_t j = 0; j < COUNT_OF(sum.at); j++) sum.at[j] += part.at[j];
    }
    return sum.counts;
}

void metrics_book_free(metrics_book *book) {
    for (size_t i = 0; i < book->by_model.n; i++) free(book->by_model.at[i]);
    free(book->by_model.at);
}
