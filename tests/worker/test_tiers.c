/* The prefix cache's tiers under real engines, with prompts of several chunks. The same-bytes matrix has the short
 * ones, and tests/scheduler/test_simulation.c the races and the faults. */
#include "common/util.h"
#include "tests/checkpoint/scratch.h"
#include "tests/worker/harness.h"

#define HYBRID FIXTURES "/tiny-hybrid"

enum { LONG_PROMPT = 2300, N_OUTPUT = 8 };

static const char *const kinds[] = {FIXTURES "/tiny-llama", HYBRID, FIXTURES "/tiny-window", FIXTURES "/tiny-mistral"};

static worker_config config_for(const char *model, const char *folder) {
    worker_config config = rig_config(model);
    config.max_model_len = 2400;
    config.n_threads = 1;
    config.kv_cache_dir = folder;
    return config;
}

static void make_job(job *j, uint32_t n_prompt, uint32_t max_tokens) {
    job_init_random(j, 1, n_prompt, max_tokens);
    j->submit.logprobs = true;
    j->sampling.temperature = 1;
}

/* Runs a job on a worker of its own, and returns the tokens that it found cached. */
static uint32_t run_once(worker_config config, job *j) {
    rig r;
    rig_start(&r, config);
    rig_run(&r, j, 1);
    rig_stop(&r);
    return j->cached_tokens;
}

static uint32_t cached_after_restart(worker_config config, uint32_t n_prompt) {
    job j;
    make_job(&j, n_prompt, 1);
    uint32_t n_cached = run_once(config, &j);
    job_free(&j);
    return n_cached;
}

static void assert_same_bytes(const job *a, const job *b) {
    assert_int_equal(a->bytes.len, b->bytes.len);
    assert_memory_equal(a->bytes.data, b->bytes.data, a->bytes.len);
}

TEST(a_long_prompt_is_restored_after_a_restart) {
    for (size_t i = 0; i <= COUNT_OF(kinds); i++) {
        worker_config config = config_for(i < COUNT_OF(kinds) ? kinds[i] : HYBRID, *state);
        if (i == COUNT_OF(kinds)) config.n_ranks = config.n_threads = 2;
        job cold, warm;
        make_job(&cold, LONG_PROMPT, N_OUTPUT);
        make_job(&warm, LONG_PROMPT, N_OUTPUT);
        assert_int_equal(run_once(config, &cold), 0);
        assert_int_equal(run_once(config, &warm), LONG_PROMPT - 1);
        assert_same_bytes(&cold, &warm);
        job_free(&cold);
        job_free(&warm);
    }
}

/* The second worker takes over before the end, so the snapshot of the finished request is of no use to it. */
TEST(a_stream_fails_over_from_a_snapshot_of_its_decoding) {
    enum { INTERVAL = 2 * SCHED_INTERVAL_UNIT, N_PROMPT = INTERVAL - 34, N_BEFORE = 70, N_ALL = 80 };
    for (size_t i = 0; i < 2 * COUNT_OF(kinds); i++) {
        worker_config config = config_for(kinds[i / 2], scratch_path(*state, i % 2 ? "overlap" : "plain"));
        config.overlap = i % 2;
        config.speculation = SPECULATION_OFF + 3;
        job whole, resumed;
        make_job(&whole, N_PROMPT, N_ALL);
        make_job(&resumed, N_PROMPT, N_ALL);
        rig first, second;
        rig_start(&first, config);
        rig_start(&second, config);
        rig_submit(&first, &whole);
        while (whole.tokens.n < N_PROMPT + N_BEFORE) rig_step(&first);
        for (size_t at = N_PROMPT; at < whole.tokens.n; at++) vec_push(&resumed.tokens, whole.tokens.at[at]);
        buf_add(&resumed.bytes, whole.bytes.data, whole.bytes.len);
        size_t n_known = whole.tokens.n;
        while (rig_step(&first)) continue;

        rig_run(&second, &resumed, 1);
        assert_same_bytes(&whole, &resumed);
        assert_in_range(engine_load(second.engine).folder->hit_tokens, INTERVAL, n_known - 1);
        rig_stop(&first);
        rig_stop(&second);
        job_free(&whole);
        job_free(&resumed);
    }
}

TEST(entries_serve_only_their_partition_and_their_drafter) {
    enum { N = 100 };
    worker_config config = config_for(FIXTURES "/tiny-mtp", *state);
    assert_int_equal(cached_after_restart(config, N), 0);
    assert_int_equal(cached_after_restart(config, N), N - 1);

    job j;
    make_job(&j, N, 1);
    j.submit.cache_partition = (ProtobufCBinaryData){LINK_PARTITION_BYTES, (uint8_t[LINK_PARTITION_BYTES]){[15] = 1}};
    assert_int_equal(run_once(config, &j), 0);
    job_free(&j);

    /* The head's KV at the last cached position depends on the prompt's last token. */
    make_job(&j, N, 1);
    j.tokens.at[N - 1]++;
    assert_int_equal(run_once(config, &j), 0);
    job_free(&j);

    worker_config others[] = {config, config, config, config};
    others[0].speculation = SPECULATION_OFF;
    others[1].draft_quantization = DRAFT_QUANTIZATION_INT4;
    others[2].draft_model = others[2].draft_folder = FIXTURES "/tiny-dflash2";
    others[3].kv_cache_dtype = OP_KV_FP8;
    for (size_t i = 0; i < COUNT_OF(others); i++) assert_int_equal(cached_after_restart(others[i], N), 0);
}

TEST(a_transient_request_leaves_nothing_and_a_reset_empties_both_tiers) {
    worker_config config = config_for(HYBRID, *state);
    config.kv_cache_host_bytes = 16 * MIB;
    rig r;
    rig_start(&r, config);
    for (int round = 0; round < 3; round++) {
        job j;
        make_job(&j, 1100, 1);
        j.submit.is_transient = !round;
        rig_run(&r, &j, 1);
        assert_int_equal(j.cached_tokens, 0);
        assert_int_equal(engine_load(r.engine).folder->written_bytes > 0, round > 0);
        assert_int_equal(engine_cache_listing(r.engine)->n_host_events, round ? 1024 / PREFIX_KEY_TOKENS : 0);
        job_free(&j);
        engine_reset_cache(r.engine);
        assert_false(rig_step(&r));
        assert_int_equal(engine_cache_reset_status(r.engine), KV_FOLDER_DONE);
        assert_int_equal(engine_load(r.engine).host->used_bytes, 0);
    }
    rig_stop(&r);
}

TEST(a_request_that_waits_for_its_pages_holds_its_reservation_and_can_be_cancelled) {
    worker_config config = config_for(HYBRID, *state);
    cached_after_restart(config, LONG_PROMPT);
    rig r;
    rig_start(&r, config);
    job j;
    make_job(&j, LONG_PROMPT, 1);
    rig_submit(&r, &j);
    Pb__Step *step;
    assert_true(engine_step(r.engine, &step, &(errmsg){""}));
    assert_null(step);
    assert_int_equal(engine_load(r.engine).running, 1);
    assert_true(engine_load(r.engine).reserved_pages > LONG_PROMPT / OP_PAGE_TOKENS);
    engine_control(r.engine, j.submit.id, PB__CONTROL__ACTION__CANCEL);
    assert_int_equal(engine_load(r.engine).reserved_pages, 0);

    /* Choices that arrive together read their prompt once. */
    job choices[4];
    for (size_t i = 0; i < COUNT_OF(choices); i++) make_job(&choices[i], LONG_PROMPT, 2);
    rig_run(&r, choices, COUNT_OF(choices));
    assert_int_equal(engine_load(r.engine).folder->hit_tokens, LONG_PROMPT - 1);
    assert_int_equal(engine_load(r.engine).computed_tokens, 2 * COUNT_OF(choices));
    for (size_t i = 0; i < COUNT_OF(choices); i++) job_free(&choices[i]);
    job_free(&j);
    rig_stop(&r);
}

/* Each turn's prompt is the last one, its reply and some new tokens. The pool holds a single context. */
TEST(agents_whose_contexts_are_ten_times_the_pool_reuse_them_from_the_host) {
    enum { N_AGENTS = 16, N_TURNS = 3, N_ADDED = 100 };
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        worker_config config = config_for(kinds[i], NULL);
        config.max_model_len = N_TURNS * (N_ADDED + N_OUTPUT);
        config.max_chunk = 32;
        config.pool_bytes = rig_tight_pool(config);
        config.kv_cache_host_bytes = 64 * MIB;
        rig r;
        rig_start(&r, config);
        job agents[N_AGENTS];
        for (int a = 0; a < N_AGENTS; a++) job_init_random(&agents[a], a, N_ADDED, N_OUTPUT);
        rig_run(&r, agents, N_AGENTS);
        for (int turn = 1; turn < N_TURNS; turn++) {
            uint32_t n_earlier = agents[0].submit.n_prompt;
            for (job *j = agents; j < agents + N_AGENTS; j++) {
                job earlier = *j;
                for (uint32_t token = 0; token < N_ADDED; token++) vec_push(&earlier.tokens, token);
                job_init(j, earlier.tokens.at, (uint32_t)earlier.tokens.n, N_OUTPUT);
                job_free(&earlier);
            }
            rig_run(&r, agents, N_AGENTS);
            for (int a = 0; a < N_AGENTS; a++) assert_true(agents[a].cached_tokens >= n_earlier * 95 / 100);
        }
        assert_true(engine_load(r.engine).host->used_bytes >= 10 * config.pool_bytes);
        for (int a = 0; a < N_AGENTS; a++) job_free(&agents[a]);
        rig_stop(&r);
    }
}

static void assert_same_as_alone(rig *cold, const job *j) {
    job alone;
    job_init(&alone, j->tokens.at, j->submit.n_prompt, j->submit.max_tokens);
    alone.submit.logprobs = true;
    rig_run(cold, &alone, 1);
    assert_same_bytes(&alone, j);
    job_free(&alone);
}

/* The next turn parts from the reply, as when reasoning is dropped, so only the snapshot at the last mark serves it. */
TEST(a_full_pool_still_saves_the_snapshot_for_the_next_turn) {
    enum { N_AGENTS = 6, SYSTEM_MARK = 20, N_ADDED = 20 };
    worker_config uncached = config_for(HYBRID, NULL);
    uncached.prefix_caching = false;
    rig cold;
    rig_start(&cold, uncached);
    for (int overlap = 0; overlap < 2; overlap++) {
        worker_config config = config_for(HYBRID, NULL);
        config.max_model_len = 300;
        config.pool_bytes = 2 * rig_tight_pool(config);
        config.kv_cache_host_bytes = 256 * MIB;
        config.overlap = overlap;
        rig r;
        rig_start(&r, config);
        for (int turn = 0; turn < 2; turn++) {
            job jobs[N_AGENTS];
            uint32_t marks[N_AGENTS][2];
            for (int i = 0; i < N_AGENTS; i++) {
                job_init_random(&jobs[i], 1 + i, 160 + 3 * i + N_ADDED * turn, N_OUTPUT);
                jobs[i].submit.logprobs = true;
                marks[i][0] = SYSTEM_MARK, marks[i][1] = jobs[i].submit.n_prompt - 1;
                jobs[i].submit.marks = marks[i];
                jobs[i].submit.n_marks = COUNT_OF(marks[i]);
            }
            rig_run(&r, jobs, N_AGENTS);
            for (int i = 0; i < N_AGENTS; i++) {
                if (turn) assert_int_equal(jobs[i].cached_tokens, marks[i][1] - N_ADDED);
                assert_same_as_alone(&cold, &jobs[i]);
                job_free(&jobs[i]);
            }
        }
        rig_stop(&r);
    }
    rig_stop(&cold);
}

int main(int argc, char **argv) {
    harness_choose_device(argc, argv);
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(a_long_prompt_is_restored_after_a_restart),
        SCRATCH_TEST(a_stream_fails_over_from_a_snapshot_of_its_decoding),
        SCRATCH_TEST(entries_serve_only_their_partition_and_their_drafter),
        SCRATCH_TEST(a_transient_request_leaves_nothing_and_a_reset_empties_both_tiers),
        SCRATCH_TEST(a_request_that_waits_for_its_pages_holds_its_reservation_and_can_be_cancelled),
        cmocka_unit_test(agents_whose_contexts_are_ten_times_the_pool_reuse_them_from_the_host),
        cmocka_unit_test(a_full_pool_still_saves_the_snapshot_for_the_next_turn),
    };
    if (argc > 2) cmocka_set_test_filter(argv[2]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
