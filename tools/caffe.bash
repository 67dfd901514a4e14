# Bash's completion for the caffe program. It takes the commands and their flags from the help.

_caffe() {
  local program=${1/#\~/$HOME} word=$2 command=${COMP_WORDS[1]} choices
  if ((COMP_CWORD == 1)) || [[ $command == help ]]; then
    choices="help $("$program" help 2>/dev/null | sed -n '/^Commands:/,$s/^  \([a-z_]*\) .*/\1/p')"
  elif [[ $word == -* ]]; then
    choices=$("$program" help "$command" 2>/dev/null | sed -n 's/^  \(--[a-z0-9_-]*=\?\).*/\1/p')
  else
    return 0  # Bash then completes the names of files.
  fi
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
  if [[ ${COMPREPLY[0]-} == *= ]]; then compopt -o nospace; fi
}

complete -o default -F _caffe caffe
