ballast_test(jinja SOURCES test_jinja.c LIBS jinja)
ballast_test(chat SOURCES test_chat.c LIBS chat)
ballast_test(chat_parity SOURCES test_chat_parity.c LIBS chat PkgConfig::crypto)

