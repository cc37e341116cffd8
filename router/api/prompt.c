#include "router/api/prompt.h"

#include "common/util.h"
#include "router/api/json_in.h"
#include "router/api/json_out.h"
#include "router/output/utf8_stream.h"

#include <stdio.h>

#define MAX_TEXT_BYTES (16 * MIB)

/* Agents recognise the code and the first words of this message, and compact their history. */
static bool too_long(const served_model *model, prompt_limit limit, const char *field, api_error *e) {
    if (!limit.is_context) return api_error_field(e, field, "is over the limit of %zu tokens", limit.max_tokens);
    api_error_set(e, 400, "context_length_exceeded",
                  "This model's maximum context length is %u tokens. However, your prompt has more than %zu tokens, "
                  "which leaves no room for a reply. Please reduce the length of the %s.",
                  model->card->max_model_len, limit.max_tokens, field);
    snprintf(e->param, sizeof e->param, "%s", field);
    return false;
}

/* A tokenizer can have added tokens that the weights lack. */
static bool check_vocabulary(const served_model *model, const id_vec *ids, const char *field, api_error *e) {
    for (size_t i = 0; i < ids->n; i++)
        if (ids->at[i] >= model->card->n_vocab)
            return api_error_field(e, field, "holds token %u, which is outside this model's vocabulary", ids->at[i]);
    return true;
}

bool prompt_from_messages(const served_model *model, const json_t *body, prompt_limit limit, chat_prompt *prompt,
                          api_error *e) {
    if (!model->chat) return api_error_field(e, "messages", "cannot be used with this model: %s", model->problem.text);
    chat_error problem;
    if (chat_encode(model->chat, body, limit.max_tokens, prompt, &problem))
        return check_vocabulary(model, &prompt->ids, "messages", e);
    *prompt = (chat_prompt){0};
    if (problem.kind == CHAT_TOO_LONG) return too_long(model, limit, "messages", e);
    api_error_set(e, 400, NULL, "'%s': %s", problem.field, problem.message.text);
    snprintf(e->param, sizeof e->param, "%s", problem.field);
    return false;
}

bool prompt_from_value(const served_model *model, const json_t *body, const json_t *value, prompt_limit limit,
                       chat_prompt *prompt, api_error *e) {
    if (json_is_array(value)) {
        if (json_array_size(value) > limit.max_tokens) return too_long(model, limit, "prompt", e);
        return json_in_ids(value, "prompt", model->card->n_vocab, &prompt->ids, e);
    }
    if (!json_is_string(value)) return api_error_field(e, "prompt", "must be a string or an array of token ids");
    if (!model->tokenizer) return api_error_field(e, "prompt", "must be token ids, since this model has no tokenizer");
    tokenizer_input in = {.text = json_string_value(value),
                          .len = json_string_length(value),
                          .add_special_tokens = true,
                          .max_tokens = limit.max_tokens};
    if (!json_in_bool(body, "add_special_tokens", &in.add_special_tokens, e)) return false;
    switch (tokenizer_encode(model->tokenizer, &in, &prompt->ids)) {
    case TOKENIZE_OK: return check_vocabulary(model, &prompt->ids, "prompt", e);
    case TOKENIZE_TOO_LONG: return too_long(model, limit, "prompt", e);
    case TOKENIZE_BAD_TEXT: break;
    }
    return api_error_field(e, "prompt", "cannot be tokenized");
}

bool prompt_write_text(const served_model *model, const id_vec *ids, const char *field, buf *out, api_error *e) {
    buf text = {0};
    utf8_stream stream = {0};
    for (size_t i = 0; model->tokenizer && i < ids->n && text.len <= MAX_TEXT_BYTES; i++) {
        size_t len;
        const char *bytes = tokenizer_bytes(model->tokenizer, ids->at[i], &len);
        utf8_stream_feed(&stream, bytes, len, &text);
    }
    utf8_stream_end(&stream, &text);
    bool fits = text.len <= MAX_TEXT_BYTES;
    if (fits) json_out_escaped(out, text.data, text.len);
    buf_free(&text);
    return fits || api_error_field(e, field, "stands for more than %d MiB of text", (int)(MAX_TEXT_BYTES / MIB));
}
