# Writes completion for bash. An empty reply falls back to file names.

function write_case(c, pattern, words,    i) {
    printf "    %s)\n        case $previous in\n", pattern
    for (i = 1; i <= n_items[c]; i++) {
        if (kind[c, i] != "option") continue
        words = words " --" name[c, i]
        if (value[c, i] != "") printf "        --%s) words='%s' ;;\n", name[c, i], choices(value[c, i])
    }
    printf "        *) %swords='%s' ;;\n        esac\n        ;;\n", c ? "[[ $word == -* ]] && " : "", words
}

END {
    for (c = 1; c <= n_commands; c++) commands = commands command[c] " "
    printf "_%s() {\n", program
    print "    local word=$2 previous=$3 each command='' words=''"
    print "    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}"
    print "    for each in \"${COMP_WORDS[@]:1:COMP_CWORD-1}\"; do"
    printf "        [[ -z $command && ' %s' == *\" $each \"* ]] && command=$each\n", commands
    print "    done\n    case $command in"
    for (c = 1; c <= n_commands; c++) write_case(c, command[c], "--help")
    write_case(0, "*", commands "--help")
    print "    esac\n    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$word\")\n}"
    printf "complete -o default -F _%s %s\n", program, program
}
