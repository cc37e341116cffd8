#include "admin/routerctl/bench/texts.h"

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

static const char *const follow_ups[] = {
    "Go through that again in more detail, step by step.",
    "What is the most common mistake that people make here, and how do I avoid it?",
    "Give me a different approach, and compare the two.",
    "Now explain it to someone who has never met the subject.",
    "Which part of your answer are you least sure of, and why?",
    "Add a worked example.",
    "Sum up our conversation as a checklist.",
};

const char *texts_question(int index) { return chat_prompts[(size_t)index % COUNT_OF(chat_prompts)]; }

const char *texts_follow_up(int index) { return follow_ups[(size_t)index % COUNT_OF(follow_ups)]; }

enum { N_CHOICES = 12, SENTENCE_TOKENS = 13 };

/* A sentence takes one phrase from each row. The words are common, so most tokenizers make one token of each. */
static const char *const phrases[][N_CHOICES] = {
    {"On Monday,", "Last year,", "In March,", "After lunch,", "At night,", "Before dawn,", "This week,", "In winter,",
     "By noon,", "That day,", "Once again,", "Years ago,"},
    {"the doctor", "a student", "our team", "the owner", "a farmer", "the council", "my brother", "the driver",
     "a visitor", "the teacher", "her friend", "the crew"},
    {"found", "sold", "checked", "moved", "painted", "counted", "ordered", "lost", "opened", "described", "built",
     "cleaned"},
    {"a red box", "the old boat", "two small tables", "the main gate", "a heavy door", "the new machine",
     "some empty bottles", "a long fence", "the last train", "three glass cases", "a paper map", "the water tank"},
    {"near the river.", "behind the school.", "in the city.", "at the market.", "under the bridge.", "on the hill.",
     "outside the bank.", "by the road.", "inside the station.", "across the field.", "beside the lake.",
     "along the coast."},
};

void texts_add_prose(buf *out, int n_tokens, uint64_t *random) {
    for (int n = 0; n < n_tokens; n += SENTENCE_TOKENS)
        for (size_t part = 0; part < COUNT_OF(phrases); part++)
            buf_printf(out, "%s%s", n || part ? " " : "", phrases[part][rng_below(random, N_CHOICES)]);
}
