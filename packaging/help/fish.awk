# Writes completion for fish.

function quote(string) { return "'" replace(replace(string, "\\", "\\\\"), "'", "\\'") "'" }

function argument(value_name) {
    if (value_name == "") return ""
    return takes_file(value_name) ? " -rF" : " -x -a " quote(choices(value_name))
}

function write_options(c, condition,    i) {
    for (i = 1; i <= n_items[c]; i++)
        if (kind[c, i] == "option")
            printf "complete -c %s -n %s -l %s%s -d %s\n", program, quote(condition), name[c, i],
                argument(value[c, i]), quote(first_sentence(text[c, i]))
}

END {
    no_command = "not __fish_seen_subcommand_from"
    for (c = 1; c <= n_commands; c++) no_command = no_command " " command[c]
    printf "complete -c %s -l help -d 'List the options'\n", program
    write_options(0, no_command)
    for (c = 1; c <= n_commands; c++) {
        printf "complete -c %s -n %s -f -a %s -d %s\n", program, quote(no_command), command[c],
            quote(first_sentence(summary[c]))
        write_options(c, "__fish_seen_subcommand_from " command[c])
    }
}
