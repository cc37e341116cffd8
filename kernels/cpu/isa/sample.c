/* Sampling as kernels/sampling.h defines it, one row to a thread, with no sort.
 *
 * The row is cut into blocks, and each block's largest value lets most passes skip most blocks. Top-p needs no
 * threshold: the token is drawn without it, and stands if the mass above it falls short of top_p. If not, it and
 * all below it are out, and the draw is repeated with the same noise, about 1 + ln(1 / top_p) times in all.
 *
 * Top-p sums its mass in integers. Log-probabilities sum a block by lane and by vec_sum, then the blocks in order. */
#include "kernels/cpu/isa/device.h"
#include "kernels/cpu/isa/vec.h"
#include "kernels/sampling.h"

#include <float.h>

enum { BLOCK = 128 };

/* Each array is padded with -INFINITY to whole vectors. */
typedef struct {
    int n_vocab, n_blocks;
    float *x;             /* [n_blocks][BLOCK] */
    float *spare;         /* As large. */
    float *maxima;        /* [n_blocks] */
    uint32_t *least_bits; /* [n_blocks]; 0 until it is known. */
    float max, temperature;
} row;

scratch_size cpu_sample_scratch(const op_shape *shape) {
    size_t n_blocks = DIV_UP(shape->n_vocab, BLOCK);
    return (scratch_size){.thread_bytes = sizeof(float) * 2 * (n_blocks * BLOCK + n_blocks + LANES)};
}

static void pad(float *values, int n, int multiple) {
    for (; n % multiple; n++) values[n] = -INFINITY;
}

/* Returns false if a logit is not finite. */
static bool load(const row *r, const float *logits) {
    ivec odd = {0};
    int t = 0, n = r->n_vocab;
    for (float *x = r->x; t + LANES <= n; t += LANES) {
        vec v = vec_load(logits + t);
        odd |= v * 0 != 0;
        vec_store(x + t, v);
    }
    for (; t < n; t++) odd[0] |= !isfinite(r->x[t] = logits[t]);
    pad(r->x, n, BLOCK);
    return !ivec_sum(odd & 1);
}

static void penalise(const row *r, const uint16_t *seen, const uint32_t *tokens, const op_sample *s) {
    float drafted[OP_MAX_DRAFTS];
    for (int i = 0; i < s->n_unseen; i++) {
        uint32_t t = tokens[s->row - i];
        drafted[i] = sampling_penalise(r->x[t], sampling_with_drafts(seen[t], t, tokens, s), s);
    }
    static const uint16_t unseen[OP_ALIGN];
    for (int first = 0; first < r->n_vocab; first += OP_ALIGN) {
        if (first + OP_ALIGN <= r->n_vocab && !memcmp(seen + first, unseen, sizeof unseen)) continue;
        for (int t = first; t < MIN(first + OP_ALIGN, r->n_vocab); t++)
            r->x[t] = sampling_penalise(r->x[t], seen[t], s);
    }
    for (int i = 0; i < s->n_unseen; i++) r->x[tokens[s->row - i]] = drafted[i];
}

static void apply_mask(const row *r, const uint32_t *mask) {
    ivec lane_bits;
    for (int lane = 0; lane < LANES; lane++) lane_bits[lane] = 1 << lane;
    for (int t = 0; t < r->n_vocab; t += LANES) {
        ivec out = ((int32_t)(mask[t / 32] >> t % 32) & lane_bits) == 0;
        vec_store(r->x + t, (vec)(((ivec)vec_load(r->x + t) & ~out) | ((ivec)vec_splat(-INFINITY) & out)));
    }
}

static void find_maxima(row *r) {
    r->max = -INFINITY;
    for (int b = 0; b < r->n_blocks; b++) {
        const float *x = r->x + b * BLOCK;
        vec largest = vec_load(x);
        UNROLLED for (int i = LANES; i < BLOCK; i += LANES) largest = vec_max(vec_load(x + i), largest);
        r->maxima[b] = vec_largest(largest);
        r->max = MAX(r->max, r->maxima[b]);
    }
    pad(r->maxima, r->n_blocks, LANES);
}

static int argmax(const row *r) {
    int b = 0, i = 0;
    while (b < r->n_blocks - 1 && r->maxima[b] != r->max) b++;
    while (i < BLOCK - 1 && r->x[b * BLOCK + i] != r->max) i++;
    return MIN(b * BLOCK + i, r->n_vocab - 1);
}

/* ---- The k-th largest ---- */

/* Unsigned integers in the order of the floats that they stand for. */
static float from_rank(uint32_t rank) { return f32_from_bits(rank >> 31 ? rank ^ 0x80000000u : ~rank); }

/* Bisects on the bits. With fewer than k values above -INFINITY, that is the result. */
static float select_largest(const float *values, int n, int k) {
    uint32_t low = ~f32_to_bits(-INFINITY), high = f32_to_bits(INFINITY) | 0x80000000u;
    while (low < high) {
        uint32_t middle = high - (high - low) / 2;
        vec threshold = vec_splat(from_rank(middle));
        ivec count = {0};
        for (int i = 0; i < n; i += LANES) count -= vec_load(values + i) >= threshold;
        if (ivec_sum(count) >= k)
            low = middle;
        else
            high = middle - 1;
    }
    return from_rank(low);
}

/* At least k values reach the k-th largest of the maxima, so only those above it need a closer look. */
static float kth_largest(const row *r, int k) {
    float bound = select_largest(r->maxima, r->n_blocks, k);
    int n = 0;
    for (int b = 0; b < r->n_blocks; b++) {
        if (r->maxima[b] <= bound) continue;
        for (const float *x = r->x + b * BLOCK, *end = x + BLOCK; x < end; x++) {
            r->spare[n] = *x;
            n += *x > bound;
        }
    }
    pad(r->spare, n, LANES);
    return n < k ? bound : select_largest(r->spare, n, k);
}

/* ---- Drawing. `lowest` is the least s that is kept. ---- */

static float scaled(const row *r, float x) { return x == r->max ? 0 : (x - r->max) / r->temperature; }

INLINE vec scaled_vec(vec x, float max, float temperature) {
    return (vec)((ivec)((x - max) / temperature) & (x != max));
}

/* The sum of sampling_mass over the tokens kept, with each mass as two 20-bit halves. The first call for a row
 * leaves e^s in `spare`, for later ones with a higher `lowest`. Short loops let the processor overlap their turns. */
static uint64_t mass_from(const row *r, float lowest, bool first_call) {
    lowest = MAX(lowest, -28); /* Below this the mass is 0. */
    float max = r->max, temperature = r->temperature, s[BLOCK];
    uint64_t total = 0;
    for (int b = 0; b < r->n_blocks; b++) {
        if (scaled(r, r->maxima[b]) < lowest) continue;
        float *x = r->x + b * BLOCK, *exp_s = r->spare + b * BLOCK;
        for (int i = 0; i < BLOCK; i += LANES) vec_store(s + i, scaled_vec(vec_load(x + i), max, temperature));
        for (int i = 0; first_call && i < BLOCK; i += LANES) vec_store(exp_s + i, vec_exp(vec_load(s + i)));
        ivec highs = {0}, lows = {0};
        for (int i = 0; i < BLOCK; i += LANES) {
            vec mass = (vec)((ivec)(vec_load(exp_s + i) * 0x1p20f) & (vec_load(s + i) >= lowest));
            ivec high = __builtin_convertvector(mass, ivec);
            highs += high;
            lows += __builtin_convertvector((mass - __builtin_convertvector(high, vec)) * 0x1p20f, ivec);
        }
        total += ((uint64_t)ivec_sum(highs) << 20) + ivec_sum(lows);
    }
    return total;
}

/* The least sampling_bits in a block, in a form that compilers vectorise. It is kept for the row's later draws. */
static uint32_t least_bits(const row *r, uint64_t key, int block) {
    if (r->least_bits[block]) return r->least_bits[block];
    uint32_t least = UINT32_MAX;
    key += (uint64_t)block * BLOCK * SAMPLING_KEY_STEP;
    _Pragma("GCC unroll 4") for (int i = 0; i < BLOCK; i++, key += SAMPLING_KEY_STEP) {
        uint32_t bits = sampling_bits(key, 0);
        least = MIN(least, bits);
    }
    return r->least_bits[block] = least;
}

/* Noise g needs a uniform draw below e^-g, so nearly every token is dismissed on its random bits alone. */
static int draw(const row *r, uint64_t key, float lowest) {
    int best = argmax(r);
    float best_score = sampling_gumbel(key, best);
    for (int b = 0; b < r->n_blocks; b++) {
        float top = scaled(r, r->maxima[b]);
        if (top < lowest || top + SAMPLING_GUMBEL_MAX < best_score) continue;
        uint32_t most_bits = (uint32_t)MIN(0x1.01p32 * expf(top - best_score), UINT32_MAX);
        if (least_bits(r, key, b) > most_bits) continue;
        for (int t = b * BLOCK; t < (b + 1) * BLOCK; t++) {
            if (__builtin_expect(sampling_bits(key, t) > most_bits, 1)) continue;
            float s = scaled(r, r->x[t]);
            if (!(s >= lowest)) continue;
            float score = s + sampling_gumbel(key, t);
            if (score < best_score || (score == best_score && t > best)) continue;
            best = t;
            best_score = score;
        }
    }
    return best;
}

static int draw_filtered(const row *r, const op_sample *s) {
    memset(r->least_bits, 0, sizeof *r->least_bits * r->n_blocks);
    float lowest = s->min_p > 0 ? logf(s->min_p) : -FLT_MAX;
    if (s->top_k > 0 && s->top_k < r->n_vocab) lowest = fmaxf(lowest, scaled(r, kth_largest(r, s->top_k)));
    if (s->top_p >= 1) return draw(r, sampling_key(s), lowest);
    for (uint64_t needed = sampling_mass_needed(mass_from(r, lowest, true), s->top_p);;) {
        int token = draw(r, sampling_key(s), lowest);
        if (r->x[token] == r->max) return token;
        float drawn = scaled(r, r->x[token]);
        lowest = MAX(nextafterf(drawn, INFINITY), drawn + FLT_MIN); /* The step up from 0 may be flushed. */
        if (mass_from(r, lowest, false) < needed) return token;
    }
}

/* ---- A row ---- */

static void insert_alternative(op_result *result, const float *x, int *n_listed, int n_top, int token) {
    if (*n_listed == n_top && x[token] <= x[result->top_tokens[n_top - 1]]) return;
    int i = *n_listed < n_top ? (*n_listed)++ : n_top - 1;
    for (; i > 0 && x[result->top_tokens[i - 1]] < x[token]; i--) result->top_tokens[i] = result->top_tokens[i - 1];
    result->top_tokens[i] = token;
}

/* A block more than 28 below the best adds less than 10^-10 of the total. */
static double log_sum_exp(const row *r) {
    float max = r->max;
    double total = 0;
    for (int b = 0; b < r->n_blocks; b++) {
        if (r->maxima[b] - max < -28) continue;
        vec sum = {0};
        for (int i = b * BLOCK; i < (b + 1) * BLOCK; i += LANES) sum += vec_exp(vec_load(r->x + i) - max);
        total += vec_sum(sum);
    }
    return max + log(total);
}

/* r holds the model's own logits. */
static void report_logprobs(row *r, op_result *result, int n_top) {
    double log_total = log_sum_exp(r);
    result->logprob = (float)(r->x[result->token] - log_total);
    if (!n_top) return;
    float bound = select_largest(r->maxima, r->n_blocks, n_top);
    int n_listed = 0;
    for (int b = 0; b < r->n_blocks; b++)
        for (int t = b * BLOCK; r->maxima[b] >= bound && t < MIN((b + 1) * BLOCK, r->n_vocab); t++)
            insert_alternative(result, r->x, &n_listed, n_top, t);
    for (int i = 0; i < n_listed; i++) result->top_logprobs[i] = (float)(r->x[result->top_tokens[i]] - log_total);
}

typedef struct {
    const cpu_device *cpu;
    const op_batch *batch;
    const float *logits;
} sample_job;

static void sample_row(const void *context, int index, int thread) {
    const sample_job *job = context;
    const op_batch *batch = job->batch;
    const op_sample *s = &batch->samples[index];
    int n_vocab = job->cpu->host.shape.n_vocab, n_blocks = DIV_UP(n_vocab, BLOCK);
    const float *logits = job->logits + (size_t)index * op_aligned(n_vocab);
    float *x = thread_scratch(job->cpu, thread), *spare = x + n_blocks * BLOCK,
          *maxima = spare + n_blocks * BLOCK + LANES;
    row r = {n_vocab, n_blocks, x, spare, maxima, (uint32_t *)(maxima + n_blocks + LANES), 0, s->temperature};
    op_result *result = &batch->results[index];
    *result = (op_result){.token = OP_NONE};
    if (s->row == OP_NONE || !load(&r, logits)) return;

    for (int i = s->first_bias; i < s->first_bias + s->n_bias; i++) x[batch->biases[i].token] += batch->biases[i].bias;
    if (s->seen != OP_NONE) penalise(&r, batch->seen + (size_t)s->seen * n_vocab, batch->tokens, s);
    if (s->mask) apply_mask(&r, batch->masks + (s->mask - 1) * op_mask_words(n_vocab));
    find_maxima(&r);
    if (!(r.max > -INFINITY)) return;
    result->token = s->temperature == 0 ? argmax(&r) : draw_filtered(&r, s);

    if (s->n_logprobs == OP_NONE) return;
    if (s->n_bias || s->seen != OP_NONE || s->mask) {
        load(&r, logits);
        find_maxima(&r);
    }
    report_logprobs(&r, result, s->n_logprobs);
}

void cpu_sample(op_device *dev, const float *logits, const op_batch *batch) {
    sample_job job = {(cpu_device *)dev, batch, logits};
    pool_run(job.cpu->pool, sample_row, &job, batch->n_samples);
}
