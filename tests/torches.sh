# The versions of torch that the scripts test with. Each takes gigabytes, so it is installed once,
# and environments link to it.
OLDEST=2.5.0 USUAL=2.13.0 NEWEST=2.14.1

# link_torch PYTHON VERSION
link_torch() {
  local folder=${XDG_CACHE_HOME:-$HOME/.cache}/ddpsync-test-torches/$2
  if [[ ! -e $folder/complete ]]; then
    python3 -m pip install --quiet --no-compile --upgrade --target "$folder" "torch==$2"
    touch "$folder/complete"
  fi
  echo "$folder" >"$(site_packages "$1")/torch.pth"
}

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
