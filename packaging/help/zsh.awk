# Writes completion for zsh.

function quote(string) { return "'" replace(string, "'", "'\\''") "'" }

function escape(string) {
    return replace(replace(replace(replace(string, "\\", "\\\\"), "[", "\\["), "]", "\\]"), ":", "\\:")
}

function action(value_name) {
    if (takes_file(value_name)) return "_files"
    return choices(value_name) == "" ? " " : "(" choices(value_name) ")"
}

function specifications(c,    i, all, help) {
    for (i = 1; i <= n_items[c]; i++) {
        if (kind[c, i] != "option") continue
        help = "[" escape(first_sentence(text[c, i])) "]"
        if (value[c, i] != "") help = "=" help ":" escape(value[c, i]) ":" action(value[c, i])
        all = all " \\\n    " quote("*--" name[c, i] help)
    }
    return all " \\\n    '--help[List the options]'"
}

END {
    printf "#compdef %s\n\nlocal curcontext=$curcontext state line\nlocal -a subcommands=(\n", program
    for (c = 1; c <= n_commands; c++) print "    " quote(command[c] ":" first_sentence(summary[c]))
    printf ")\n_arguments -C%s '1: :{_describe command subcommands}' '*:: :->arguments' && return\n", specifications(0)
    print "[[ $state == arguments ]] || return\ncase $line[1] in"
    for (c = 1; c <= n_commands; c++) printf "%s) _arguments%s '*: :_files' ;;\n", command[c], specifications(c)
    print "esac"
}
