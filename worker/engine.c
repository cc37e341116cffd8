#include "worker/engine.h"

#include "common/log.h"
#include "common/util.h"
#include "kernels/check/check.h"
#include "worker/card.h"
#include "worker/host_memory.h"
#include "worker/runner.h"
#include "worker/submission.h"

/* An Output, and the values that it points at. */
typedef struct {
    Pb__Output message;
    op_result result;
} output;

struct engine {
    weights weights;
    card card;
    runner *runner;
    sched *sched;
    LIST_HEAD(, submission) submissions;
    Pb__Step step;
    Pb__Load load;
    output *outputs; /* [max_seqs] */
};

/* ---- Start-up ---- */

static bool plan_memory(budget *b, const worker_config *config, const model_config *model, checkpoint *files,
                        const device *dev, errmsg *err) {
    uint64_t weight_bytes, available = dev->info.memory_bytes;
    if (dev->info.host_memory && !host_memory_available("", &available, err)) return false;
    return weights_measure(dev, model, files, false, &weight_bytes, err) &&
           budget_plan(b, config, model, dev, weight_bytes, available, err);
}

/* The test suite runs the CPU's kernels themselves, but may never have met this card, driver and library. */
static bool check_device(const worker_config *config, const device *dev, const op_shape *shape, unsigned layouts,
                         errmsg *err) {
    if (dev->info.host_memory || config->skip_self_check) return true;
    uint64_t start_ns = clock_ns();
    if (!op_check(dev->ops, &dev->options, shape, &(op_check_config){.layouts = layouts}, err))
        return err_prefix(err, "the GPU failed its self-check");
    log_info("the GPU passed its self-check in %.1f s", (double)(clock_ns() - start_ns) / SECOND_NS);
    return true;
}

static bool load(engine *e, const worker_config *config, const model_config *model, checkpoint *files,
                 const device *dev, errmsg *err) {
    budget b;
    if (!plan_memory(&b, config, model, files, dev, err) || !check_device(config, dev, &b.shape, files->layouts, err))
        return false;
    if (!dev->ops->prepare(dev->handle, &b.shape, err) || !weights_load(&e->weights, dev, model, files, false, err))
        return false;
    if (!(e->runner = runner_new(dev, &e->weights, &b.shape, &b.sched, err))) return false;
    e->sched = sched_new(&b.sched);
    card_fill(&e->card, config, model, &b, dev, &e->weights);
    pb__step__init(&e->step);
    e->step.outputs = mem_zalloc(b.sched.max_seqs, sizeof *e->step.outputs);
    e->step.load = &e->load;
    e->outputs = mem_zalloc(b.sched.max_seqs, sizeof *e->outputs);
    return true;
}

engine *engine_new(const worker_config *config, const device *dev, errmsg *err) {
    engine *e = mem_zalloc(1, sizeof *e);
    model_config model;
    checkpoint files = {0};
    bool ok = model_config_read(&model, config->folder, err) && model_texts_read(&e->card.texts, config->folder, err) &&
              checkpoint_open(&files, config, &model, err) && load(e, config, &model, &files, dev, err);
    checkpoint_close(&files);
    if (ok) return e;
    engine_free(e);
    return NULL;
}

void engine_free(engine *e) {
    if (!e) return;
    engine_cancel_all(e);
    sched_free(e->sched);
    runner_free(e->runner);
    model_texts_free(&e->card.texts);
    free(e->step.outputs);
    free(e->outputs);
    free(e);
}

const Pb__Card *engine_card(const engine *e) { return &e->card.message; }

Pb__Load engine_load(const engine *e) {
    sched_stats stats = sched_statistics(e->sched);
    Pb__Load load = PB__LOAD__INIT;
    load.running = stats.n_running;
    load.waiting = stats.n_waiting;
    load.pages = stats.pages.n_pages;
    load.reserved_pages = stats.pages.n_held + stats.pages.n_promised;
    load.cached_pages = stats.pages.n_cached;
    load.steps = stats.n_steps;
    load.parks = stats.n_parks;
    load.computed_tokens = stats.n_rows;
    load.tokens_without_snapshot = stats.n_without_snapshot;
    return load;
}

/* ---- Requests ---- */

static submission *find(const engine *e, uint64_t id) {
    submission *s;
    LIST_FOREACH(s, &e->submissions, link)
        if (s->id == id) return s;
    return NULL;
}

static void end(engine *e, submission *s) {
    sched_remove(e->sched, &s->request);
    LIST_REMOVE(s, link);
    submission_free(s);
}

bool engine_submit(engine *e, const Pb__Submit *message, errmsg *err) {
    if (find(e, message->id)) return err_set(err, "the request's id is in use");
    submission *s = submission_new(message, e->card.message.n_vocab, e->card.message.max_model_len, err);
    if (!s) return false;
    LIST_INSERT_HEAD(&e->submissions, s, link);
    sched_add(e->sched, &s->request);
    return true;
}

void engine_control(engine *e, uint64_t id, Pb__Control__Action action) {
    submission *s = find(e, id);
    if (!s) return;
    if (action == PB__CONTROL__ACTION__CANCEL)
        end(e, s);
    else
        sched_pause(e->sched, &s->request, action == PB__CONTROL__ACTION__PAUSE);
}

void engine_cancel_all(engine *e) {
    for (submission *s = LIST_FIRST(&e->submissions), *next; s; s = next) {
        next = LIST_NEXT(s, link);
        end(e, s);
    }
}

void engine_reset_cache(engine *e) { sched_reset_cache(e->sched); }

/* ---- Steps ---- */

static void report_token(output *out, const submission *s, const op_result *result) {
    Pb__Output *m = &out->message;
    out->result = *result;
    m->n_tokens = 1;
    m->tokens = (uint32_t *)&out->result.token;
    if (s->sample.n_logprobs == OP_NONE) return;
    m->n_logprobs = 1;
    m->logprobs = &out->result.logprob;
    m->n_top_tokens = m->n_top_logprobs = (size_t)s->sample.n_logprobs;
    m->top_tokens = out->result.top_tokens;
    m->top_logprobs = out->result.top_logprobs;
}

/* result is NULL if the item did not sample. */
static void report(engine *e, const sched_item *item, const op_result *result) {
    static const Pb__Output__Finish finishes[] = {
        [SCHED_UNFINISHED] = PB__OUTPUT__FINISH__NONE,
        [SCHED_STOP] = PB__OUTPUT__FINISH__STOP,
        [SCHED_LENGTH] = PB__OUTPUT__FINISH__LENGTH,
        [SCHED_FAILED] = PB__OUTPUT__FINISH__ERROR,
    };
    submission *s = submission_of(item->request);
    if (s->started && !result) return;
    output *out = &e->outputs[e->step.n_outputs];
    Pb__Output *m = e->step.outputs[e->step.n_outputs++] = &out->message;
    pb__output__init(m);
    m->id = s->id;
    m->started = !s->started;
    if (!s->started) m->cached_tokens = MIN(item->position, s->n_prompt);
    s->started = true;
    m->finish = finishes[item->finish];
    if (item->finish == SCHED_FAILED)
        m->error = "the model produced logits that are not finite";
    else if (result)
        report_token(out, s, result);
    if (item->finish) end(e, s);
}

bool engine_step(engine *e, Pb__Step **step, errmsg *err) {
    *step = NULL;
    sched_batch *plan = sched_plan(e->sched);
    if (!plan) return true;
    const op_result *results = runner_step(e->runner, plan, err), *next = results;
    if (!results) return false;

    sched_item *last = plan->items + plan->n_items;
    for (sched_item *item = plan->items; item < last; item++)
        if (item->samples) item->token = next++->token;
    sched_commit(e->sched);

    e->step.n_outputs = 0;
    for (sched_item *item = plan->items; item < last; item++) report(e, item, item->samples ? results++ : NULL);
    e->load = engine_load(e);
    *step = &e->step;
    return true;
}

bool engine_read_logits(engine *e, int index, float *logits, errmsg *err) {
    return runner_read_logits(e->runner, index, logits, err);
}
