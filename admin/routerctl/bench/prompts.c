/* What `bench` asks. Every prompt starts differently, so a prefix cache saves only the template's own opening. */
#include "admin/routerctl/bench/bench.h"
#include "common/util.h"

/* Neighbours differ in kind, so that a short run still sees prose, code, reasoning and other languages. */
static const char *const chat_prompts[] = {
    "Explain how vaccines train the immune system, for a curious twelve-year-old.",
    "Write a Python function that merges overlapping intervals, with tests.",
    "One pipe fills a tank in 6 hours and another in 4. A drain empties it in 12. How long with all three open?",
    "Write a short story about a lighthouse keeper who receives a letter addressed to the sea.",
    "Explica las causas principales de la caída del Imperio romano de Occidente.",
    "Compare PostgreSQL and SQLite for a small web shop, and recommend one.",
    "Plan three days in Lisbon for a family with two small children and no car.",
    "Draft a polite email that asks a supplier why an order is three weeks late, and proposes two remedies.",
    "Implement a ring buffer in C, and explain how it tells full from empty.",
    "Why do central banks raise interest rates when inflation is high, and what can go wrong?",
    "请介绍一下中国茶的主要种类，以及它们的制作方法有什么不同。",
    "Give me a recipe for a vegetarian dinner for four that takes under forty minutes.",
    "Prove that the square root of two is irrational, then say where the proof fails for four.",
    "Write a SQL query that finds each customer's three largest orders, and explain it clause by clause.",
    "My laptop loses its Wi-Fi every time it wakes from sleep. Help me find the cause.",
    "Write a poem of five stanzas about the first cold morning of autumn.",
    "Erkläre, wie eine Wärmepumpe funktioniert und wann sie sich für ein altes Haus lohnt.",
    "Describe five invented books as a JSON array, with title, author, year, genres and a summary.",
    "What are the strongest arguments for and against a four-day working week?",
    "Write a React component for a searchable list that waits for a pause in typing before it fetches.",
    "Summarise the history of the printing press and its effect on science.",
    "I can run two kilometres. Make me a ten-week plan that gets me to ten.",
    "Rédige une lettre de motivation pour un poste de bibliothécaire dans une petite ville.",
    "Write a shell script that backs up a folder every night and keeps the last seven copies.",
    "Two dice are rolled and at least one shows a six. What is the chance that both do? Explain the common mistake.",
    "Write a dialogue in which a landlord and a tenant settle a dispute about a broken boiler.",
    "How does a black hole form, and how do astronomers know that one is there?",
    "Explain ownership and borrowing in Rust to a Java programmer, with examples.",
    "初めて京都を訪れる人に、おすすめの過ごし方を教えてください。",
    "Suggest ten names for a neighbourhood bakery, each with a slogan and the reason it fits.",
    "Design a service that shortens URLs for ten million users. Cover storage, caching and failures.",
    "What should I ask before I accept a job at an early-stage company, and why?",
};

static json_t *chat_messages(workload *w, int index) {
    json_t *text =
        json_sprintf("%06u. %s", rng_below(&w->random, 1000000), chat_prompts[(size_t)index % COUNT_OF(chat_prompts)]);
    return json_pack("[{s:s,s:o}]", "role", "user", "content", text);
}

/* A vocabulary starts with control tokens and lone bytes, which the lowest quarter of the range leaves out. */
static json_t *random_ids(workload *w) {
    uint32_t lowest = (uint32_t)w->vocab_size / 4, n_ids = (uint32_t)w->vocab_size - lowest;
    json_t *ids = json_array();
    for (int i = 0; i < w->input_len; i++)
        json_array_append_new(ids, json_integer(lowest + rng_below(&w->random, n_ids)));
    return ids;
}

json_t *workload_request(workload *w, int index) {
    json_t *request = json_copy(w->shared);
    if (w->input_len)
        json_object_set_new(request, "prompt", random_ids(w));
    else
        json_object_set_new(request, "messages", chat_messages(w, index));
    return request;
}
