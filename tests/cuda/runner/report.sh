# shellcheck shell=bash disable=SC2154 # tests/cuda/run sets the options.
# Turns the parts' results into Markdown.

verdict() {
  local outcomes
  outcomes=$(cut -f 1 "$work"/*/results)
  if $interrupted; then
    echo interrupted
  elif [[ $outcomes =~ failed|hung ]]; then
    echo failed
  elif [[ ! $outcomes ]]; then
    echo "no test was chosen"
  else
    echo passed
  fi
}

print_summary() {
  local part
  echo "Result $setting: **$(verdict)**"
  echo
  echo "| Part | Passed | Failed | Hung | Skipped | Seconds |"
  echo "|---|---|---|---|---|---|"
  for part in "${parts[@]}"; do
    awk -v part="$part" -v seconds="${part_seconds[$part]}" '{ ++n[$1] } END {
      printf "| %s | %d | %d | %d | %d | %d |\n", part, n["passed"], n["failed"], n["hung"],
        n["skipped"], seconds
    }' "$work/$part/results"
  done
  echo
  [[ ! -s $work/summary ]] || printf '%s\n\n' "$(<"$work/summary")"
}

# A long output keeps its start, which has the first error, and its end.
print_output() {
  echo '````text'
  awk '{ line[NR] = substr($0, 1, 1000) } END {
    for (i = 1; i <= NR; ++i) {
      if (i <= 100 || i > NR - 200) print line[i]
      else if (i == 101) print "[" NR - 300 " lines are left out]"
    }
  }' "$1"
  printf '````\n\n'
}

print_failures() {
  local outcome name reason output
  sort -k 2 "$1" | while IFS=$'\t' read -r outcome name reason output; do
    [[ $outcome == failed || $outcome == hung ]] || continue
    printf '### %s: %s\n\n%s\n\n' "${outcome^}" "$name" "$reason"
    [[ ! -s $output ]] || print_output "$output"
  done
}

print_skips() {
  sort -t $'\t' -k 3,3 -k 2,2 "$1" | awk -F '\t' '$1 == "skipped" {
    if (!count++) print "### Skipped\n"
    if ($3 != reason) print "- " (reason = $3)
    print "  - `" $2 "`"
  } END { if (count) print "" }'
}

print_report() {
  local part details
  printf '# Tensorferry %s\n\n' "$title"
  print_summary
  printf '%s\n' "$(<"$work/host")"
  for part in "${parts[@]}"; do
    details=$(
      [[ ! -s $work/$part/table ]] || printf '%s\n\n' "$(<"$work/$part/table")"
      print_failures "$work/$part/results"
      print_skips "$work/$part/results"
    )
    [[ ! $details ]] || printf '\n## %s\n\n%s\n' "${part^}" "$details"
  done
}
