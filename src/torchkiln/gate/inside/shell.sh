# Runs the script beside it and says how that ended, since an entrypoint may drop its arguments or their exit code.
shell=$(command -v bash || echo sh)
"$shell" -e "${0%/*}/script.sh"
status=$?
printf '\nGATE_EXIT %s\n' "$status"
exit "$status"
