ballast_test(common SOURCES test_common.c)
