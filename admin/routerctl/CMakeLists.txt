ballast_program(routerctl
  SOURCES chat.c client.c completion.c drafts.c main.c status.c terminal.c
  LIBS common PkgConfig::curl PkgConfig::event PkgConfig::jansson PkgConfig::utf8proc)

target_sources(routerctl PRIVATE bench/bench.c bench/load.c bench/prompts.c bench/report.c)
