#include "router/output/decoder.h"

#include "common/util.h"
#include "model/text/tokenizer.h"

#include <string.h>

static const char open_tag[] = "<think>", close_tag[] = "</think>";

void decoder_init(decoder *d, const decoder_rules *rules, decoder_sink *sink, void *context) {
    *d = (decoder){.rules = rules, .sink = sink, .context = context};
    d->phase = rules->reasoning == CHAT_REASONING_OPEN       ? DECODER_THINK_OPENED
               : rules->reasoning == CHAT_REASONING_POSSIBLE ? DECODER_MAY_THINK
                                                             : DECODER_ANSWERING;
    if (rules->n_stops) d->matched = mem_zalloc(rules->n_stops, sizeof *d->matched);
}

void decoder_free(decoder *d) {
    buf_free(&d->fresh);
    buf_free(&d->held);
    free(d->matched);
}

static bool is_thinking(const decoder *d) { return d->phase == DECODER_THINK_OPENED || d->phase == DECODER_THINKING; }

/* Sends what is held, but for its last n_kept bytes. */
static void release(decoder *d, size_t n_kept) {
    size_t n = d->held.len - MIN(n_kept, d->held.len);
    if (!n) return;
    d->sink(d->context, is_thinking(d) ? DECODER_REASONING : DECODER_ANSWER, d->held.data, n);
    buf_drop(&d->held, n);
}

/* Of stop strings that end at the same byte the longest wins, since it starts first. */
static size_t advance_stops(decoder *d, char byte) {
    size_t longest = 0;
    for (size_t i = 0; i < d->rules->n_stops; i++) {
        const stop_string *stop = &d->rules->stops[i];
        d->matched[i] = stop_string_advance(stop, d->matched[i], byte);
        if (d->matched[i] == stop->len) longest = MAX(longest, stop->len);
    }
    return d->n_tokens > d->rules->min_tokens ? longest : 0;
}

static size_t undecided_answer(const decoder *d) {
    size_t longest = 0;
    for (size_t i = 0; i < d->rules->n_stops; i++) longest = MAX(longest, d->matched[i]);
    return d->rules->include_stop ? 0 : longest;
}

/* Each phase takes what it can of the text, and returns how many bytes that was. */

static size_t take_answer(decoder *d, const char *text, size_t len) {
    for (size_t i = 0; d->rules->n_stops && i < len; i++) {
        size_t n_stop = advance_stops(d, text[i]);
        if (!n_stop) continue;
        buf_add(&d->held, text, i + 1);
        release(d, d->rules->include_stop ? 0 : n_stop);
        buf_truncate(&d->held, 0);
        d->finish = DECODER_STOPPED;
        return len;
    }
    buf_add(&d->held, text, len);
    release(d, undecided_answer(d));
    return len;
}

static void answer_without_thinking(decoder *d) {
    d->phase = DECODER_ANSWERING;
    take_answer(d, open_tag, d->n_tag);
}

static size_t take_opening(decoder *d, const char *text, size_t len) {
    for (size_t i = 0; i < len; i++) {
        if (text[i] != open_tag[d->n_tag]) {
            answer_without_thinking(d);
            return i;
        }
        if (++d->n_tag < sizeof open_tag - 1) continue;
        d->phase = DECODER_THINK_OPENED;
        d->n_tag = 0;
        return i + 1;
    }
    return len;
}

static size_t take_breaks(decoder *d, const char *text, size_t len) {
    size_t n = 0;
    while (n < len && text[n] == '\n') n++;
    if (n < len) d->phase = d->phase == DECODER_THINK_OPENED ? DECODER_THINKING : DECODER_ANSWERING;
    return n;
}

static size_t take_reasoning(decoder *d, const char *text, size_t len) {
    for (size_t i = 0; i < len; i++) {
        /* The tag's first byte does not recur in it, so a mismatch starts over. */
        if (d->n_tag && text[i] != close_tag[d->n_tag]) d->n_tag = d->n_breaks = 0;
        if (text[i] != close_tag[d->n_tag]) {
            d->n_breaks = text[i] == '\n' ? d->n_breaks + 1 : 0;
        } else if (++d->n_tag == sizeof close_tag - 1) {
            buf_add(&d->held, text, i + 1);
            release(d, d->n_breaks + d->n_tag);
            buf_truncate(&d->held, 0);
            d->phase = DECODER_THINK_CLOSED;
            return i + 1;
        }
    }
    buf_add(&d->held, text, len);
    release(d, d->n_breaks + d->n_tag);
    return len;
}

/* Returns whether any of the fresh text belonged to the think block. */
static bool take_fresh(decoder *d) {
    bool thought = is_thinking(d);
    for (size_t i = 0; i < d->fresh.len; i++) d->n_characters += (d->fresh.data[i] & 0xc0) != 0x80;
    for (size_t at = 0; at < d->fresh.len && d->finish == DECODER_RUNNING; thought |= is_thinking(d)) {
        const char *text = d->fresh.data + at;
        size_t len = d->fresh.len - at;
        switch (d->phase) {
        case DECODER_MAY_THINK: at += take_opening(d, text, len); break;
        case DECODER_THINK_OPENED:
        case DECODER_THINK_CLOSED: at += take_breaks(d, text, len); break;
        case DECODER_THINKING: at += take_reasoning(d, text, len); break;
        case DECODER_ANSWERING: at += take_answer(d, text, len); break;
        }
    }
    d->fresh.len = 0;
    return thought;
}

static bool is_tag(const char *bytes, size_t len, const char *tag) {
    return len == strlen(tag) && !memcmp(bytes, tag, len);
}

static void decode(decoder *d, uint32_t token) {
    const tokenizer *tok = d->rules->tokenizer;
    if (!tok) return;
    size_t len;
    const char *bytes = tokenizer_bytes(tok, token, &len);
    if (d->rules->skip_special_tokens && tokenizer_is_special(tok, token)) {
        /* Some vocabularies mark the think tags as special. */
        bool is_awaited = d->phase == DECODER_MAY_THINK ? is_tag(bytes, len, open_tag)
                                                        : is_thinking(d) && is_tag(bytes, len, close_tag);
        if (!is_awaited) return;
    }
    utf8_stream_feed(&d->utf8, bytes, len, &d->fresh);
}

void decoder_feed(decoder *d, uint32_t token) {
    const decoder_rules *rules = d->rules;
    bool stops = false;
    for (size_t i = 0; i < rules->n_stop_tokens; i++) stops |= rules->stop_tokens[i] == token;
    d->n_tokens++;
    if (!stops || rules->include_stop) decode(d, token);
    d->n_reasoning_tokens += take_fresh(d);
    if (d->finish == DECODER_RUNNING && (stops || d->n_tokens >= rules->max_tokens))
        decoder_end(d, stops ? DECODER_STOPPED : DECODER_AT_LENGTH);
}

void decoder_end(decoder *d, decoder_finish finish) {
    utf8_stream_end(&d->utf8, &d->fresh);
    take_fresh(d);
    if (d->phase == DECODER_MAY_THINK) answer_without_thinking(d);
    release(d, 0);
    if (d->finish == DECODER_RUNNING) d->finish = finish;
}
