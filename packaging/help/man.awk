# Writes a manual page.

function roff(string) {
    string = replace(replace(string, "\\", "\\e"), "-", "\\-")
    return (string ~ /^[.']/ ? "\\&" : "") replace(replace(string, "'", "\\(aq"), "`", "\\(ga")
}

# A blank line starts a paragraph only between two pieces of running text.
function write_items(c,    i, k, in_paragraph) {
    in_paragraph = 1
    for (i = 1; i <= n_items[c]; i++) {
        k = kind[c, i]
        if (k == "blank") {
            if (written) in_paragraph = 0
            continue
        }
        if (k == "usage" && c == 0) continue
        if (k == "option")
            printf ".TP\n\\fB%s\\fR%s\n%s\n", roff("--" name[c, i]),
                value[c, i] == "" ? "" : " \\fI" roff(value[c, i]) "\\fR", roff(text[c, i])
        else if (k == "command")
            printf ".TP\n\\fB%s\\fR\n%s\n", roff(command[text[c, i]]), roff(summary[text[c, i]])
        else
            printf k == "text" ? "%s%s\n" : "%s\\fB%s\\fR\n", in_paragraph ? "" : ".PP\n", roff(text[c, i])
        in_paragraph = written = 1
    }
    written = 0
}

function first(wanted,    i) {
    for (i = 1; i <= n_items[0]; i++)
        if (kind[0, i] == wanted) return text[0, i]
}

END {
    printf ".TH %s 1 \"\" \"Ballast %s\" \"User Commands\"\n", toupper(program), version
    printf ".SH NAME\n%s \\- %s\n", program, roff(first_sentence(first("text")))
    printf ".SH SYNOPSIS\n\\fB%s\\fR\n.SH DESCRIPTION\n", roff(first("usage"))
    write_items(0)
    for (c = 1; c <= n_commands; c++) {
        printf ".SH %s\n", toupper(program " " command[c])
        write_items(c)
    }
    printf ".SH SEE ALSO\n.BR %s (1)\n", program == "ballast" ? "routerctl" : "ballast"
}
