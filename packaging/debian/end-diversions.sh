# Ends the diversions that the preinst made. The files themselves stay.
end_diversions() {
    LC_ALL=C dpkg-divert --list ngnd-old-release | cut -d ' ' -f 3 | while read -r file; do
        dpkg-divert --quiet --package ngnd-old-release --no-rename --remove "$file"
    done
}
