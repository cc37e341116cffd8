# Reads a program's --help, then each command's after a line "@command NAME", for a writer's END rule.
#
#   command[c], summary[c]     for c from 1 to n_commands; section 0 is the program's own help
#   n_items[c], kind[c, i]     "usage", "heading", "command", "option", "text" or "blank"
#   text[c, i]                 the line, or the option's help
#   name[c, i], value[c, i]    an option without its dashes, and its value's name, which a flag lacks

function add(item_kind, item_text) {
    kind[section, ++n_items[section]] = item_kind
    text[section, n_items[section]] = item_text
}

# A flag that is on by default is only ever typed to turn it off.
function add_option(option, value_name,    help) {
    getline help
    sub(/^ +/, "", help)
    sub(/^\[no-\]/, "no-", option)
    if (option ~ /^no-/) help = "Turns this off: " help
    add("option", help)
    name[section, n_items[section]] = option
    value[section, n_items[section]] = value_name
}

function replace(string, old, new,    at, done) {
    while ((at = index(string, old))) {
        done = done substr(string, 1, at - 1) new
        string = substr(string, at + length(old))
    }
    return done string
}

# The words that a value such as auto|cpu|cuda allows, or nothing.
function choices(value_name) { return value_name ~ /^[a-z0-9_.-]+\|[a-z0-9_.|-]+$/ ? replace(value_name, "|", " ") : "" }

function takes_file(value_name) { return value_name ~ /FILE|PATH|FOLDER|DIR/ }

function first_sentence(string) {
    sub(/\.( .*)?$/, "", string)
    return string
}

BEGIN { section = 0 }
/^@command / { section++; next }
/^Usage: / { add("usage", substr($0, 8)); next }
/^  --/ { add_option(substr($1, 3), substr($0, length($1) + 4)); next }
/^[A-Z][A-Za-z ]*:$/ { add("heading", substr($0, 1, length - 1)); next }
/^$/ { add("blank"); next }
section == 0 && /^  [a-z]/ {
    command[++n_commands] = $1
    sub(/^ +[^ ]+ +/, "")
    summary[n_commands] = $0
    add("command", n_commands)
    next
}
{ add("text", $0) }
