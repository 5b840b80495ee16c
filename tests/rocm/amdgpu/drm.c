/* The ioctls of a card's render node. Through these the HSA runtime maps virtual memory, with its rights. */
#include "amdgpu.h"
#include <libdrm/amdgpu_drm.h>
#include <stdio.h>

static struct buffer *buffer_of(int card, uint32_t handle) {
  struct buffer *buffer = numbered(handle);
  return buffer && buffer->has_gem_handle[card] ? buffer : NULL;
}

static int name_driver(struct drm_version *answer) {
  answer->version_major = 3, answer->version_minor = 57;
  if (answer->name) memcpy(answer->name, "amdgpu", LESSER(answer->name_len, strlen("amdgpu")));
  if (answer->date && answer->desc) *answer->date = *answer->desc = '0';
  answer->name_len = strlen("amdgpu"), answer->date_len = answer->desc_len = 1;
  return 0;
}

/* Every other answer is zero. */
static int describe_card(struct drm_amdgpu_info *question) {
  struct drm_amdgpu_info_device card = {
      .device_id = 0x740f, .family = AMDGPU_FAMILY_AI, .gpu_counter_freq = 100000, .virtual_address_offset = 1 << 21,
      .virtual_address_max = 1ull << 47, .virtual_address_alignment = 4096};
  void *answer = memset((void *)question->return_pointer, 0, question->return_size);
  if (question->query == AMDGPU_INFO_ACCEL_WORKING) *(uint32_t *)answer = true;
  if (question->query == AMDGPU_INFO_DEV_INFO) memcpy(answer, &card, LESSER(sizeof card, question->return_size));
  return 0;
}

/* A buffer has one handle on a card, however often it is imported. */
static int open_handle(int card, struct drm_prime_handle *wanted) {
  struct buffer *buffer = import_buffer(wanted->fd);
  if (!buffer) return EINVAL;
  if (buffer->has_gem_handle[card]) release_buffer(buffer);
  buffer->has_gem_handle[card] = true, wanted->handle = buffer->number;
  return 0;
}

static int close_handle(int card, struct drm_gem_close *wanted) {
  struct buffer *buffer = buffer_of(card, wanted->handle);
  if (!buffer) return EINVAL;
  unmap_gem_pages(card, buffer);
  buffer->has_gem_handle[card] = false;
  return release_buffer(buffer), 0;
}

static int exchange_metadata(int card, struct drm_amdgpu_gem_metadata *wanted) {
  struct buffer *buffer = buffer_of(card, wanted->handle);
  if (!buffer) return ENOENT;
  return keep_metadata(buffer, &wanted->data, sizeof wanted->data, wanted->op == AMDGPU_GEM_METADATA_OP_SET_METADATA), 0;
}

static int describe_buffer(int card, struct drm_amdgpu_gem_op *question) {
  struct buffer *buffer = buffer_of(card, question->handle);
  if (!buffer) return ENOENT;
  if (question->op != AMDGPU_GEM_OP_GET_GEM_CREATE_INFO) not_implemented("this operation on a GEM buffer");
  *(struct drm_amdgpu_gem_create_in *)question->value = (struct drm_amdgpu_gem_create_in){buffer->size, 4096, AMDGPU_GEM_DOMAIN_VRAM};
  return 0;
}

static int find_offset(int card, union drm_amdgpu_gem_mmap *question) {
  struct buffer *buffer = buffer_of(card, question->in.handle);
  return buffer ? (question->out.addr_ptr = mmap_offset(buffer), 0) : ENOENT;
}

static int change_mapping(int card, struct drm_amdgpu_gem_va *wanted) {
  struct buffer *buffer = buffer_of(card, wanted->handle);
  if (!buffer) return ENOENT;
  if (wanted->operation == AMDGPU_VA_OP_UNMAP) return unmap_pages(card, buffer, wanted->va_address);
  if (wanted->operation != AMDGPU_VA_OP_MAP) not_implemented("this operation on a card's addresses");
  int rights = (wanted->flags & AMDGPU_VM_PAGE_READABLE ? READABLE : 0) | (wanted->flags & AMDGPU_VM_PAGE_WRITEABLE ? WRITABLE : 0);
  return map_pages(card, buffer, wanted->va_address, wanted->map_size, wanted->offset_in_bo, rights, true);
}

#define ON(name) case _IOC_NR(DRM_IOCTL_##name)

int drm_ioctl(int card, unsigned number, void *argument) {
  switch (number) {
  ON(VERSION): return name_driver(argument);
  ON(AMDGPU_INFO): return describe_card(argument);
  ON(PRIME_FD_TO_HANDLE): return open_handle(card, argument);
  ON(GEM_CLOSE): return close_handle(card, argument);
  ON(AMDGPU_GEM_METADATA): return exchange_metadata(card, argument);
  ON(AMDGPU_GEM_OP): return describe_buffer(card, argument);
  ON(AMDGPU_GEM_MMAP): return find_offset(card, argument);
  ON(AMDGPU_GEM_VA): return change_mapping(card, argument);
  }
  char what[64];
  sprintf(what, "the DRM ioctl %#x", number);
  not_implemented(what);
}
