ballast_test(tokenizer SOURCES test_tokenizer.c LIBS text PkgConfig::jansson)
ballast_test(bpe SOURCES test_bpe.c LIBS text)

