#include "router/api/openai.h"

#include "router/api/json_out.h"

#include <inttypes.h>
#include <time.h>

/* JSON has no infinity. This is what OpenAI sends for an impossible token. */
#define LOWEST_LOGPROB (-9999.0f)

void openai_choice_free(openai_choice *c) {
    buf *parts[] = {&c->reasoning, &c->answer,       &c->token_ids,  &c->logprobs,
                    &c->tokens,    &c->top_logprobs, &c->text_offset};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) buf_free(parts[i]);
}

size_t openai_choice_bytes(const openai_choice *c) {
    return c->reasoning.cap + c->answer.cap + c->token_ids.cap + c->logprobs.cap + c->tokens.cap + c->top_logprobs.cap +
           c->text_offset.cap;
}

void openai_add_text(void *context, decoder_channel channel, const char *text, size_t len) {
    openai_choice *c = context;
    json_out_escaped(channel == DECODER_REASONING ? &c->reasoning : &c->answer, text, len);
}

static const char *bytes_of(const generation *g, uint32_t token, size_t *len) {
    *len = 0;
    return g->model->tokenizer ? tokenizer_bytes(g->model->tokenizer, token, len) : NULL;
}

/* Names are keys in a completion's top_logprobs, so tokens that are not text do not all become U+FFFD. */
static void write_token_name(const generation *g, uint32_t token, buf *out) {
    size_t len;
    const char *bytes = bytes_of(g, token, &len);
    buf_putc(out, '"');
    if (!len || g->tokens_as_ids) {
        json_out_literal(out, "token_id:");
        json_out_count(out, token);
    } else if (utf8_stream_is_valid(bytes, len)) {
        json_out_escaped(out, bytes, len);
    } else {
        json_out_literal(out, "bytes:");
        for (size_t i = 0; i < len; i++) buf_printf(out, "\\\\x%02x", (uint8_t)bytes[i]);
    }
    buf_putc(out, '"');
}

/* Nine digits give back the same float. */
static void write_logprob(float logprob, buf *out) {
    float finite = logprob > 0 ? 0 : logprob >= LOWEST_LOGPROB ? logprob : LOWEST_LOGPROB;
    buf_printf(out, finite == (float)(int)finite ? "%.1f" : "%.9g", finite);
}

/* Leaves the object open. */
static void write_chat_entry(const generation *g, uint32_t token, float logprob, buf *out) {
    json_out_literal(out, "{\"token\":");
    write_token_name(g, token, out);
    json_out_literal(out, ",\"logprob\":");
    write_logprob(logprob, out);
    json_out_literal(out, ",\"bytes\":[");
    size_t len;
    const char *bytes = bytes_of(g, token, &len);
    for (size_t i = 0; i < len; i++) {
        if (i) buf_putc(out, ',');
        json_out_count(out, (uint8_t)bytes[i]);
    }
    buf_putc(out, ']');
}

static void add_chat_logprobs(openai_choice *c, const generation *g, const Pb__Output *output, size_t at) {
    size_t n_top = output->n_top_tokens / output->n_tokens, first = at * n_top;
    json_out_separate(&c->logprobs);
    write_chat_entry(g, output->tokens[at], output->logprobs[at], &c->logprobs);
    json_out_literal(&c->logprobs, ",\"top_logprobs\":[");
    for (size_t i = first; i < first + n_top; i++) {
        if (i > first) buf_putc(&c->logprobs, ',');
        write_chat_entry(g, output->top_tokens[i], output->top_logprobs[i], &c->logprobs);
        buf_putc(&c->logprobs, '}');
    }
    json_out_literal(&c->logprobs, "]}");
}

static void write_pair(const generation *g, uint32_t token, float logprob, bool is_first, buf *out) {
    if (!is_first) buf_putc(out, ',');
    write_token_name(g, token, out);
    buf_putc(out, ':');
    write_logprob(logprob, out);
}

static void add_completion_logprobs(openai_choice *c, const generation *g, const Pb__Output *output, size_t at) {
    size_t n_top = output->n_top_tokens / output->n_tokens, first = at * n_top;
    json_out_separate(&c->tokens);
    write_token_name(g, output->tokens[at], &c->tokens);
    json_out_separate(&c->logprobs);
    write_logprob(output->logprobs[at], &c->logprobs);
    json_out_separate(&c->top_logprobs);
    buf_putc(&c->top_logprobs, '{');
    bool has_chosen = false;
    for (size_t i = first; i < first + n_top; i++) {
        write_pair(g, output->top_tokens[i], output->top_logprobs[i], i == first, &c->top_logprobs);
        has_chosen |= output->top_tokens[i] == output->tokens[at];
    }
    if (!has_chosen) write_pair(g, output->tokens[at], output->logprobs[at], !n_top, &c->top_logprobs);
    buf_putc(&c->top_logprobs, '}');
}

void openai_add_token(openai_choice *c, const generation *g, const Pb__Output *output, size_t at, size_t text_offset) {
    if (g->return_token_ids) {
        json_out_separate(&c->token_ids);
        json_out_count(&c->token_ids, output->tokens[at]);
    }
    if (!output->n_logprobs) return;
    if (g->dialect == DIALECT_CHAT) {
        add_chat_logprobs(c, g, output, at);
        return;
    }
    add_completion_logprobs(c, g, output, at);
    json_out_separate(&c->text_offset);
    json_out_count(&c->text_offset, text_offset);
}

void openai_write_head(const generation *g, const char *id, buf *out) {
    const char *object = g->dialect == DIALECT_COMPLETION ? "text_completion"
                         : g->stream                      ? "chat.completion.chunk"
                                                          : "chat.completion";
    buf_printf(out, "{\"id\":\"%s\",\"object\":\"%s\",\"created\":%lld,\"model\":", id, object, (long long)time(NULL));
    json_out_string(out, g->model->card->name);
    json_out_literal(out, ",\"system_fingerprint\":");
    json_out_string(out, g->model->card->fingerprint);
    buf_printf(out, ",\"seed\":%" PRId64 ",\"choices\":[", g->seed);
}

/* Writes the opening and then the part, which it empties. */
static void move(buf *out, const char *opening, buf *part) {
    buf_puts(out, opening);
    if (part->len) buf_add(out, part->data, part->len);
    part->len = 0;
}

static void write_message(openai_choice *c, const generation *g, buf *out) {
    bool is_first = !c->has_begun, has_reasoning = c->reasoning.len > 0;
    buf_puts(out, g->stream ? ",\"delta\":{" : ",\"message\":{");
    if (is_first) json_out_literal(out, "\"role\":\"assistant\",");
    if (has_reasoning) {
        move(out, "\"reasoning_content\":\"", &c->reasoning);
        json_out_literal(out, "\",");
    }
    if (c->answer.len || is_first) {
        move(out, "\"content\":\"", &c->answer);
        json_out_literal(out, "\",");
    }
    out->len -= out->data[out->len - 1] == ',';
    buf_putc(out, '}');
}

static void write_text(openai_choice *c, const generation_prompt *prompt, buf *out) {
    json_out_literal(out, ",\"text\":\"");
    if (!c->has_begun && prompt->echo.len) buf_add(out, prompt->echo.data, prompt->echo.len);
    move(out, "", &c->answer);
    buf_putc(out, '"');
}

static void write_logprobs(openai_choice *c, const generation *g, buf *out) {
    if (!c->logprobs.len) {
        json_out_literal(out, ",\"logprobs\":null");
        return;
    }
    if (g->dialect == DIALECT_CHAT) {
        move(out, ",\"logprobs\":{\"content\":[", &c->logprobs);
    } else {
        move(out, ",\"logprobs\":{\"tokens\":[", &c->tokens);
        move(out, "],\"token_logprobs\":[", &c->logprobs);
        move(out, "],\"top_logprobs\":[", &c->top_logprobs);
        move(out, "],\"text_offset\":[", &c->text_offset);
    }
    json_out_literal(out, "]}");
}

static void write_prompt_ids(const generation_prompt *prompt, buf *out) {
    json_out_literal(out, ",\"prompt_token_ids\":");
    json_out_ids(out, prompt->encoded.ids.at, prompt->encoded.ids.n);
}

void openai_write_choice(openai_choice *c, const generation *g, uint32_t index, decoder_finish finish, buf *out) {
    static const char *const endings[] = {[DECODER_RUNNING] = ",\"finish_reason\":null}",
                                          [DECODER_STOPPED] = ",\"finish_reason\":\"stop\"}",
                                          [DECODER_AT_LENGTH] = ",\"finish_reason\":\"length\"}"};
    json_out_literal(out, "{\"index\":");
    json_out_count(out, index);
    if (g->dialect == DIALECT_CHAT)
        write_message(c, g, out);
    else
        write_text(c, &g->prompts[index / g->n], out);
    write_logprobs(c, g, out);
    if (g->return_token_ids) {
        move(out, ",\"token_ids\":[", &c->token_ids);
        buf_putc(out, ']');
        if (g->dialect == DIALECT_COMPLETION && !c->has_begun) write_prompt_ids(&g->prompts[index / g->n], out);
    }
    buf_puts(out, endings[finish]);
    c->has_begun = true;
}

static void write_count(buf *out, const char *opening, uint64_t n) {
    buf_puts(out, opening);
    json_out_count(out, n);
}

void openai_write_tail(const generation *g, const token_usage *usage, bool is_first, buf *out) {
    buf_putc(out, ']');
    if (is_first && g->return_token_ids && g->dialect == DIALECT_CHAT) write_prompt_ids(g->prompts, out);
    if (usage) {
        write_count(out, ",\"usage\":{\"prompt_tokens\":", usage->prompt);
        write_count(out, ",\"completion_tokens\":", usage->completion);
        write_count(out, ",\"total_tokens\":", usage->prompt + usage->completion);
        write_count(out, ",\"prompt_tokens_details\":{\"cached_tokens\":", usage->cached);
        write_count(out, "},\"completion_tokens_details\":{\"reasoning_tokens\":", usage->reasoning);
        json_out_literal(out, "}}");
    }
    buf_putc(out, '}');
}
