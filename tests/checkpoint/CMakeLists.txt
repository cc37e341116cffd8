ballast_test(config SOURCES test_config.c LIBS checkpoint PkgConfig::jansson)
ballast_test(safetensors SOURCES test_safetensors.c LIBS checkpoint)
ballast_test(texts SOURCES test_texts.c LIBS checkpoint)
