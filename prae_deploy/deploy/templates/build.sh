#!/usr/bin/env bash
# Builds this bundle's engine for this machine's GPU and TensorRT, tests it, and prints the command
# that serves it. Needs no Python and no network. Arguments are passed to trtexec.
#
# Optional environment variables:
#   TENSORRT_ROOT     a TensorRT outside the system's directories, with include/, lib/ and bin/
#   CUDA_HOME         default /usr/local/cuda
#   TRITON_ROOT       default /opt/tritonserver
#   DEEPSTREAM_ROOT   default /opt/nvidia/deepstream/deepstream
#   BUILD_DIRECTORY   keeps the intermediate files; by default a temporary directory is used
set -euo pipefail

resolve_path() { realpath --canonicalize-missing --no-symlinks -- "$1"; }

tensorrt_root=${TENSORRT_ROOT:+$(resolve_path "$TENSORRT_ROOT")}
cuda_root=$(resolve_path "${CUDA_HOME:-/usr/local/cuda}")
triton_root=$(resolve_path "${TRITON_ROOT:-/opt/tritonserver}")
deepstream_root=$(resolve_path "${DEEPSTREAM_ROOT:-/opt/nvidia/deepstream/deepstream}")
build_directory=${BUILD_DIRECTORY:+$(resolve_path "$BUILD_DIRECTORY")}
PATH=${tensorrt_root:+$tensorrt_root/bin:}${CUDA_HOME:+$cuda_root/bin:}$PATH
PATH+=:$cuda_root/bin:/usr/src/tensorrt/bin:/opt/tensorrt/bin
multiarch=$(uname -m)-linux-gnu
trtexec_arguments=("$@")
missing_count=0

cd -- "$(dirname -- "$(realpath -- "${BASH_SOURCE[0]}")")"
# host, engine_file, shape_flags, half_layers, plugin_error and standard_layers_error
source ./settings.sh

exit_with_error() {
  printf 'error: %s\n' "$1" >&2
  exit 1
}

report_missing() {
  printf 'missing: %s (%s)\n' "$1" "$2" >&2
  missing_count=$((missing_count + 1))
}

require_program() { command -v "$1" >/dev/null || report_missing "$1" "$2"; }

require_file() { [[ -f $1 ]] || report_missing "$1" "$2"; }

# Prints the first argument that is a file, if any.
find_file() {
  local path
  for path in "$@"; do
    if [[ -f $path ]]; then
      printf '%s\n' "$path"
      return
    fi
  done
}

# Sets tensorrt_library, tensorrt_include and tensorrt_version (such as 1003), where they are found.
# An engine loads only in the TensorRT that built it, so the host's own library takes precedence.
find_tensorrt() {
  local host_library='' header
  case $host in
  triton)
    host_library=$triton_root/backends/tensorrt/libtriton_tensorrt.so
    require_file "$host_library" "run this in Triton's container, or set TRITON_ROOT"
    ;;
  deepstream)
    host_library=$deepstream_root/lib/libnvds_infer.so
    require_file "$host_library" "run this where DeepStream is installed, or set DEEPSTREAM_ROOT"
    [[ ! -f $host_library ]] ||
      require_file "$deepstream_root/sources/includes/nvdsinfer_custom_impl.h" \
        "DeepStream's headers: use its triton container, which has the development files"
    ;;
  esac
  tensorrt_library=
  if [[ -f $host_library ]]; then
    tensorrt_library=$(ldd "$host_library" | sed -n 's|.*libnvinfer\.so\.[0-9]* => \(/.*\) (.*|\1|p')
  fi
  local prefixes=("${tensorrt_root:-/usr}")
  [[ -n $tensorrt_root ]] || prefixes+=(/usr/local /usr/local/tensorrt /opt/tensorrt)
  [[ -n $tensorrt_library ]] || tensorrt_library=$(find_file \
    "${prefixes[@]/%//lib/$multiarch/libnvinfer.so}" "${prefixes[@]/%//lib/libnvinfer.so}" \
    "${prefixes[@]/%//lib64/libnvinfer.so}")
  [[ -n $tensorrt_library ]] ||
    report_missing libnvinfer.so "apt install libnvinfer-dev, or set TENSORRT_ROOT"

  header=$(find_file "${prefixes[@]/%//include/$multiarch/NvInferVersion.h}" \
    "${prefixes[@]/%//include/NvInferVersion.h}")
  tensorrt_include=${header%/*}
  tensorrt_version=
  if [[ -z $header ]]; then
    report_missing NvInferVersion.h "apt install libnvinfer-headers-dev, or set TENSORRT_ROOT"
  elif command -v c++ >/dev/null; then
    tensorrt_version=$(echo 'NV_TENSORRT_MAJOR * 100 + NV_TENSORRT_MINOR' |
      c++ -E -P -x c++ -imacros "$header" - | tail -n 1)
    tensorrt_version=$((tensorrt_version))
  fi
}

# Sets form: plugin, or standard for standard layers.
select_form() {
  ((tensorrt_version >= 805)) || exit_with_error "TensorRT is older than 8.5"
  if ((tensorrt_version >= 1003)) && [[ -z $plugin_error ]]; then
    form=plugin
    require_program nvcc "install CUDA 12 or later, set CUDA_HOME, or deploy with --plugin none"
    return
  fi
  form=standard
  local reason=${plugin_error:-the plugin needs TensorRT 10.3}
  [[ -z $standard_layers_error ]] || exit_with_error "$reason, and $standard_layers_error"
  echo "Using standard layers: $reason."
}

check_tools() {
  require_program cmake "apt install cmake"
  require_program make "apt install make"
  require_program c++ "apt install g++"
  require_program trtexec "apt install libnvinfer-bin, or set TENSORRT_ROOT"
  require_file "$cuda_root/include/cuda_runtime_api.h" "install the CUDA toolkit, or set CUDA_HOME"
  find_tensorrt
  [[ -z $tensorrt_version ]] || select_form
  ((missing_count == 0)) || exit 1
  [[ $host != triton || $form != plugin || $PWD != *\;* ]] ||
    exit_with_error "Triton splits the plugin's path at semicolons; move this directory"
}

# Runs a command, and prints its output only if it fails. Arguments: a description, the command.
run_step() {
  echo "$1..."
  "${@:2}" >"$build_directory/step.log" 2>&1 && return
  cat "$build_directory/step.log" >&2
  exit_with_error "$1 failed"
}

# Arguments: a directory of sources/, the CMake target, and further CMake options.
compile_target() {
  cmake -G 'Unix Makefiles' -S "$build_directory/sources/$1" -B "$build_directory/$1" \
    -DCMAKE_BUILD_TYPE=Release -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$build_directory/$1" \
    -DTENSORRT_INCLUDE_DIR="$tensorrt_include" "${@:3}" &&
    cmake --build "$build_directory/$1" --parallel "$(nproc)" --target "$2"
}

# Sets runner, plugin (an empty array for standard layers) and binaries, the files to install.
compile_sources() {
  # Make cannot build in a path with some characters, such as $ and ;, which the bundle's may have.
  find sources -type f -exec install -C -D -m 644 {} "$build_directory/{}" \;
  run_step "Compiling the runner" compile_target runner run_engine \
    -DTENSORRT_LIBRARY="$tensorrt_library" -DCUDA_INCLUDE_DIR="$cuda_root/include"
  runner=$build_directory/runner/run_engine
  binaries=("$runner")
  plugin=()
  local architecture registrar=''
  architecture=$("$runner" --architecture) || exit_with_error "cannot use the GPU"
  if [[ $form == plugin ]]; then
    run_step "Compiling the plugin for sm_$architecture" compile_target plugin \
      prae_tensorrt_libraries -DCMAKE_CUDA_ARCHITECTURES="$architecture"
    plugin=("$build_directory/plugin/libprae_tensorrt.so")
    registrar=$build_directory/plugin/libprae_tensorrt_register.so
    binaries+=("${plugin[@]}" "$registrar")
  fi
  if [[ $host == deepstream ]]; then
    run_step "Compiling the box parser" compile_target deepstream prae_deepstream \
      -DDEEPSTREAM_ROOT="$deepstream_root" -DCUDA_INCLUDE_DIR="$cuda_root/include" \
      -DPRAE_REGISTRAR="$registrar"
    binaries+=("$build_directory/deepstream/libprae_deepstream.so")
  fi
}

# Arguments: the ONNX file, the engine to write, and further trtexec flags.
build_engine() {
  local flags=(--skipInference --stronglyTyped)
  if ((tensorrt_version < 1000)); then
    flags=(--buildOnly)
    # Without strong typing, --fp16 may apply to any layer, and box areas overflow float16. trtexec
    # ignores --layerPrecisions without --precisionConstraints, and takes only exact names or *.
    [[ -z $half_layers ]] ||
      flags+=(--fp16 --precisionConstraints=prefer "--layerPrecisions=*:fp32,$half_layers")
  fi
  trtexec --onnx="$1" --saveEngine="$2" "${flags[@]}" "${plugin[@]/#/--dynamicPlugins=}" \
    "${@:3}" "${trtexec_arguments[@]}"
}

# Arguments: the engine, and the directory of the test case.
test_engine() {
  "$runner" --self-test "$1" "$2" "${plugin[@]}" ||
    exit_with_error "the self-test failed, so $engine_file was not written"
}

print_serve_command() {
  local command
  case $host in
  tensorrt)
    echo "Run it on a preprocessed image with:"
    command=("$PWD/run_engine" "$PWD/$engine_file" INPUT.bin)
    [[ $form != plugin ]] || command+=("$PWD/libprae_tensorrt.so")
    ;;
  triton)
    echo "Serve it with:"
    command=("$triton_root/bin/tritonserver" "--model-repository=$PWD/models")
    [[ $form != plugin ]] ||
      command+=("--backend-config=tensorrt,plugins=$PWD/libprae_tensorrt_register.so")
    ;;
  deepstream)
    echo "Use it in a pipeline as:"
    command=(nvinfer "config-file-path=$PWD/config_infer.txt")
    ;;
  esac
  printf '%q' "${command[0]}"
  printf ' %q' "${command[@]:1}"
  echo
}

check_tools
export CUDA_HOME=$cuda_root
# A system directory in this variable would hide a container's forward-compatible CUDA driver.
[[ $tensorrt_library == /usr/lib* || $tensorrt_library == /lib* ]] ||
  export LD_LIBRARY_PATH=${tensorrt_library%/*}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
if [[ -z $build_directory ]]; then
  build_directory=$(mktemp -d)
  trap 'rm -rf -- "$build_directory"' EXIT
fi
mkdir -p "$build_directory"
compile_sources

engine=$build_directory/model.engine
run_step "Building the engine, which can take minutes" \
  build_engine "model.$form.onnx" "$engine" "${shape_flags[@]}"
if [[ -d self_test/postprocessing ]]; then
  run_step "Building an engine of the post-processing alone" build_engine \
    "self_test/postprocessing/model.$form.onnx" "$build_directory/postprocessing.engine"
  echo "Testing the post-processing alone. To test the network too, deploy with --images."
  test_engine "$build_directory/postprocessing.engine" self_test/postprocessing
fi
if [[ -d self_test/model ]]; then
  echo "Running the engine."
  test_engine "$engine" self_test/model
else
  echo "The engine is not tested: the bundle was written with --no-self-test."
fi

# install replaces a file instead of overwriting it, so a running host keeps its mapped libraries.
install -t . "${binaries[@]}"
install -D -m 644 "$engine" "$engine_file"
print_serve_command
